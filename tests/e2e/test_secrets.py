"""The kubelet hands a job its Secrets, a job that lacks one says so, and none of them leaks."""

from tests.e2e.commands import wait_for
from tests.e2e.jobs import CONTAINER

# Should the image have the package, it must still reach no server.
OFFLINE = CONTAINER | {"env": [*CONTAINER["env"], {"name": "WANDB_MODE", "value": "offline"}]}


def test_a_job_waits_for_its_token_but_not_for_a_trackers_key(cluster, new_job):
    """The job also has an arbitrary UID, and a sidecar that would run for ever."""
    sidecar = {
        "name": "mesh",
        "image": cluster.trainer_image,
        "command": ["sh", "-c", "trap exit TERM; sleep infinity & wait"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    job = new_job(
        nodes=1,
        model={"tokenSecret": {"name": "hf"}},
        tracking={"wandb": {"keySecret": {"name": "absent"}}},
        podTemplate={"spec": {"containers": [OFFLINE, sidecar], "securityContext": {"runAsUser": 54321}}},
    )
    gate = job.add_fault("gate", 0, step=1)  # Keeps the pod from finishing.
    job.apply()

    status = job.until(lambda status: 'secret "hf" not found' in status["message"], "it said why it waits")
    assert (status["phase"], status["restarts"]) == ("Pending", 0)
    assert "spec.model.tokenSecret" in status["message"]

    job.kubectl("create", "secret", "generic", "hf", "--from-literal=token=hf_example")
    job.until(lambda status: status["phase"] != "Pending", "its pod had started")
    (pod,) = job.members()
    script = "printenv HF_TOKEN; id -u; df -h --output=size /dev/shm"
    seen = job.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script)
    assert seen.stdout.split() == ["hf_example", "54321", "Size", "2.0G"]

    job.reach(gate)
    job.open(gate)
    job.phase("Succeeded")
    wait_for(lambda: job.pods()[0]["status"]["phase"] != "Running", "the sidecar to be ended")
    log = job.leaders_log()
    assert "Saved step 18" in log
    assert "hf_example" not in log + job.kubectl("get", "ftj,pods,events", "--output=json").stdout
    assert job.workspace.shell(f"grep -rl hf_example {job.folder} || true") == ""
