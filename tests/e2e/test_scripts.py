"""A team's own script, in a team's own image."""

import json

import pytest

from tests.e2e.commands import wait_for
from tests.spec_cases import AS_SCRIPT
from tests.trainer.scripts.driving import PROGRAMS


@pytest.fixture
def script_job(cluster, workspace, new_job):
    if not cluster.is_lab:
        pytest.skip("only the lab can build images")
    workspace.put(PROGRAMS, "programs")

    def make(name, image, **changes):
        script = {"path": "programs/loop.py", "args": ["fsdp", f"out-{name}", "12"]}
        changes |= AS_SCRIPT | {"lora": None, "training": None, "script": script, "image": image}
        return new_job(name, **changes)

    return make


@pytest.mark.timeout(600)
def test_a_loop_in_an_image_of_its_own_survives_a_kill_and_a_lost_pod(cluster, workspace, script_job):
    image = cluster.image("own")
    script_job("calm", image).apply().phase("Succeeded")  # First, as it would meet the other's faults.
    job = script_job("hit", image, checkpoint={"memory": {"everySteps": 1}})
    gates = [job.add_fault("gate", 0, step, "stepping") for step in (4, 9)]
    job.apply().reach(gates[0])
    job.signal_worker(0)
    job.reach(gates[1])
    job.kubectl("delete", "pod", job.status()["pods"][0], "--wait=false")
    status = job.phase("Succeeded")

    for rank in range(2):
        hit, calm = (json.loads(workspace.shell(f"cat out-{name}/{rank}.json")) for name in ("hit", "calm"))
        assert hit == calm
    assert job.details("start", "source") == [None, "memory", "peer"]
    assert job.details("start", "step")[-1] == 9
    assert (status["step"], status["message"]) == (12, "The script succeeded at step 12.")
    assert "Rank 0 is done." in job.leaders_log()


def test_an_image_without_the_agent_fails_at_once_with_the_line_to_add(cluster, script_job):
    job = script_job("bare", cluster.image("bare"), nodes=1).apply()

    status = job.phase("Failed")

    assert "pip install '/steadytune[script]'" in status["message"]
    assert status["restarts"] == 0
    assert [message for _, message in wait_for(job.notices, "the Event")] == [status["message"]]
