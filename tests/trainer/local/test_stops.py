"""A stop keeps every step, whatever the volume, the other nodes or the driver do. A loss is told."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests import tiny
from tests.chaos.target import FLIP
from tests.runs import is_alive, wait_for

pytestmark = pytest.mark.long

SHARDS = "*/shard-*"
EACH_STEP = {"everySteps": 4, "memory": {"everySteps": 1}}
NO_MEMORY = {"everySteps": 4, "memory": {"enabled": False}}
AT_STAKE = (
    "The stop waits for the volume, as steps 5 to 7 would be lost. Mend the volume, or press Ctrl-C again"
)


def held_at_step_7(run):
    gate = run.faults.add("gate", 0, step=7)
    run.start().reach(gate)
    run.committed(4)
    return gate


def agents_of(run):
    return [run.worker(rank).parent() for rank in range(run.spec["nodes"])]


def stopped_on_a_full_volume(new_run, mount, checkpoint):
    run = new_run(mount=mount, checkpoint=checkpoint)
    held_at_step_7(run)
    mount.set(write=[SHARDS, "ENOSPC"])
    run.process.send_signal(signal.SIGINT)
    run.until(lambda: AT_STAKE in run.stderr, "it said what is at stake")
    return run


@pytest.mark.parametrize("checkpoint", [EACH_STEP, NO_MEMORY], ids=["from memory", "without"])
def test_a_stop_waits_for_a_failing_volume(new_run, mount, checkpoint):
    run = stopped_on_a_full_volume(new_run, mount, checkpoint)
    run.until(lambda: run.details("saveFailed", "step").count(7) >= 2, "it tried again")
    mount.set()
    run.finish(130)

    assert run.details("commit", "step") == [4, 7]
    assert "go on from step 7." in run.stderr
    assert "has lost" not in run.stderr


def test_a_second_ctrl_c_gives_the_steps_up_and_names_them(new_run, mount, undisturbed):
    run = stopped_on_a_full_volume(new_run, mount, EACH_STEP)
    run.process.send_signal(signal.SIGINT)
    assert "Warning: the run has lost steps 5 to 7." in run.finish(130).stderr
    mount.set()
    run.start().finish()

    assert run.details("stepsLost", "firstStep", "lastStep") == [(5, 7)]
    run.assert_same_result(undisturbed())


def test_nodes_that_all_leave_wait_for_the_volume_and_write_the_best_step_first(new_run, mount):
    run = new_run(mount=mount, checkpoint=EACH_STEP | {"keepBest": None})
    before, after = (run.faults.add("gate", 0, step=step) for step in (5, 7))
    run.start().reach(before)
    run.committed(4)
    mount.set(write=[SHARDS, "EIO"])
    before.unlink()
    run.reach(after)
    agents, driver = agents_of(run), psutil.Process(run.process.pid)
    driver.suspend()
    failures = len(run.events("saveFailed"))
    for agent in agents:
        agent.terminate()
    run.until(lambda: len(run.events("saveFailed")) >= failures + 3, "they tried again")
    assert all(map(is_alive, agents))
    mount.set()
    run.until(lambda: not any(map(is_alive, agents)), "the agents left")
    driver.resume()

    assert [int(each.name.split("-")[1]) for each in run.checkpoints()] == [4, 6, 7]


def test_the_last_node_saves_though_its_workers_wait_for_a_silent_one(new_run):
    run = new_run(checkpoint=EACH_STEP)
    run.faults.add("patient", rank=0)
    run.faults.add("patient", rank=1)
    gate = run.faults.add("gate", 0, step=8, phase="backward")
    run.start().reach(gate)
    (survivor, silent), driver = agents_of(run), psutil.Process(run.process.pid)
    frozen = [driver, silent, run.worker(1)]
    for process in frozen:
        process.suspend()
    survivor.terminate()
    run.until(lambda: not is_alive(survivor), "the survivor left")
    for process in frozen[1:]:
        process.kill()

    assert run.checkpoints()[-1].name in ("step-00000006-attempt-0001", "step-00000007-attempt-0001")


def test_a_driver_that_was_paused_keeps_its_nodes(new_run, undisturbed):
    run = new_run(checkpoint=EACH_STEP, recovery={"nodeLostTimeout": "2s"})
    gate = held_at_step_7(run)
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(7)  # The fault itself: longer than an answer may take.
    run.process.send_signal(signal.SIGCONT)
    gate.unlink()
    run.finish()

    assert (len(run.events("start")), run.events("failure")) == (1, [])
    run.assert_same_result(undisturbed())


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_with_every_snapshot_damaged_and_no_checkpoint_the_run_starts_over(new_run, undisturbed, recipe):
    run = new_run(recipe, checkpoint=EACH_STEP)
    gate = run.faults.add("gate", 0, step=4, phase="optimizing")
    run.start().reach(gate)
    for agent in agents_of(run):
        subprocess.run([sys.executable, "-c", FLIP, str(agent.pid), "*"], check=True)
    run.worker(0).kill()
    run.finish()

    assert run.details("start", "step") == [0, 0]
    assert run.details("stepsLost", "firstStep", "lastStep") == [(1, 3)]
    run.assert_same_result(undisturbed(recipe))


def test_a_run_saves_and_stops_when_its_python_caller_is_killed(new_run):
    run = new_run(nodes=1)
    gate = run.faults.add("gate", 0, step=7)
    job = tiny.write_job(run.home / "job.yaml", run.spec)
    program = "import sys, steadytune; steadytune.run(*sys.argv[1:])"
    with (run.home / "stderr").open("w") as stderr:
        command = [sys.executable, "-c", program, job, run.path]
        run.process = subprocess.Popen(command, stderr=stderr, env=run.environment)
    run.reach(gate)
    started = psutil.Process(run.process.pid).children(recursive=True)
    os.kill(run.process.pid, signal.SIGKILL)
    run.process.wait()
    wait_for(lambda: not any(map(is_alive, started)), "the run to end")

    assert run.details("stop", "step") == [7]
    assert re.match("step-00000007-", run.checkpoints()[-1].name)
