"""The kubelet hands a job its Secrets, and a job that lacks one says so."""

from tests.e2e.jobs import CONTAINER

# Should the image have the package, it must still reach no server.
OFFLINE = CONTAINER | {"env": [*CONTAINER["env"], {"name": "WANDB_MODE", "value": "offline"}]}


def test_a_job_waits_for_its_token_but_not_for_a_trackers_key(new_job):
    job = new_job(
        nodes=1,
        model={"tokenSecret": {"name": "hf"}},
        tracking={"wandb": {"keySecret": {"name": "absent"}}},
        podTemplate={"spec": {"containers": [OFFLINE]}},
    )
    job.add_fault("gate", 0, step=1)  # Keeps the pod from finishing.
    job.apply()

    status = job.until(lambda status: 'secret "hf" not found' in status["message"], "it said why it waits")
    assert (status["phase"], status["restarts"]) == ("Pending", 0)
    assert "spec.model.tokenSecret" in status["message"]

    job.kubectl("create", "secret", "generic", "hf", "--from-literal=token=hf_example")
    job.until(lambda status: status["phase"] != "Pending", "its pod had started")
    (pod,) = job.members()
    seen = job.kubectl("exec", pod["metadata"]["name"], "--", "printenv", "HF_TOKEN")
    assert seen.stdout.strip() == "hf_example"
