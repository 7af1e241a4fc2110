"""Today's operator takes over a running job from the last release's, through `helm upgrade`.

It builds that commit's images from the git history, so CI leaves it out. It needs root, for the lab:

    make test ARGS='tests/compatibility -m e2e -n 0'
"""

import shutil

import pytest

from tests.compatibility.formats import RELEASED, check_out
from tests.e2e.cluster import LAB_SCRIPTS, SYSTEM_NAMESPACE
from tests.e2e.commands import run
from tests.e2e.jobs import Job, build_inputs
from tests.e2e.opening import open_cluster

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(900, func_only=True)]


@pytest.fixture
def old_code(tmp_path):
    check_out(RELEASED, tmp_path / "code")
    return tmp_path / "code"


@pytest.fixture
def old_images(old_code):
    run(LAB_SCRIPTS / "install.sh")
    script = old_code / "tests/e2e/lab/image.sh"
    return {name: run(script, "build", name).stdout.strip() for name in ("operator", "trainer")}


@pytest.fixture
def lab(old_code, old_images, monkeypatch):
    """With the old chart and images installed, and nothing left of today's."""
    monkeypatch.delenv("STEADYTUNE_E2E_CONTEXT", raising=False)
    with open_cluster() as lab:
        lab.helm("uninstall", "steadytune", f"--namespace={SYSTEM_NAMESPACE}")
        lab.kubectl("delete", "crd/finetunejobs.steadytune.dev", f"namespace/{SYSTEM_NAMESPACE}")
        for image in old_images.values():
            run(LAB_SCRIPTS / "image.sh", "load", image)
        values = (f"--set-string={name}.image={image}" for name, image in old_images.items())
        lab.install(*values, chart=old_code / "charts/steadytune")
        yield lab


@pytest.fixture
def workspace(lab, old_code, tmp_path):
    (tmp_path / "inputs").mkdir()
    inputs = build_inputs(tmp_path / "inputs")
    # The faults are injected into the old trainer's modules.
    shutil.copy(old_code / "tests/injected/sitecustomize.py", inputs / "injected")
    with lab.workspace() as workspace:
        workspace.put(inputs, ".")
        yield workspace


def images(pods):
    return {container["image"] for pod in pods for container in pod["spec"]["containers"]}


def uids(pods):
    return [pod["metadata"]["uid"] for pod in pods]


def test_a_job_keeps_its_old_trainer_and_survives_faults_under_the_new_operator(
    lab, workspace, old_images, tmp_path
):
    undisturbed = Job(lab, workspace, "undisturbed").apply()
    finished = undisturbed.phase("Succeeded")
    job = Job(lab, workspace)
    gates = [job.add_fault("gate", 0, step) for step in (2, 7, 10)]
    job.apply().reach(gates[0])
    first_pods = job.members()
    assert images(lab.get("pods", namespace=SYSTEM_NAMESPACE)) == {old_images["operator"]}

    lab.install("--reset-then-reuse-values")

    lab.wait_for(
        lambda: images(lab.get("pods", namespace=SYSTEM_NAMESPACE)) == {lab.operator_image},
        "the old operator to be gone",
    )
    assert lab.operator_image != old_images["operator"]
    assert lab.trainer_image != old_images["trainer"]
    job.open(gates[0])
    job.reach(gates[1])
    assert job.saved(4)["restarts"] == 0, "the upgrade itself restarts nothing"
    assert uids(job.members()) == uids(first_pods)

    job.signal_worker(1)
    job.reach(gates[2])
    failure = job.status()["lastFailure"]
    assert (failure["kind"], failure["rank"], failure["step"]) == ("Crash", 1, 7)
    job.kubectl("delete", "pod", first_pods[0]["metadata"]["name"], "--wait=false")
    status = job.phase("Succeeded")

    assert (status["restarts"], job.details("start", "step")) == (2, [0, 4, 10])
    assert set(uids(job.pods())) - set(uids(first_pods)), "the deleted pod was replaced"
    assert images(job.pods()) == {status["image"]} == {old_images["trainer"]}
    job.fetch(tmp_path).assert_same_result(undisturbed.fetch(tmp_path))
    assert undisturbed.status()["completionTime"] == finished["completionTime"]

    halfway = job.add_fault("gate", 0, 6)  # The jobs of a workspace share their faults.
    moved = Job(lab, workspace, "moved", image=old_images["trainer"])
    moved.apply().reach(halfway)
    moved.apply(image=lab.trainer_image).phase("Succeeded")
    assert (moved.details("start", "step"), images(moved.pods())) == ([0, 6], {lab.trainer_image})
    moved.fetch(tmp_path).assert_same_result(undisturbed.fetch(tmp_path))

    later = Job(lab, workspace, "later", nodes=1).apply()
    assert images(lab.wait_for(later.pods, "a new job's pod")) == {lab.trainer_image}
