"""What the manual and the examples tell a user to do works on a cluster."""

import json
import os
import shlex
import subprocess

from tests import manual
from tests.pages import Page
from tests.runs import Folder


def follow(cluster, workspace, home, script):
    """Runs a page's commands in `home`, as a user whose context is the workspace."""
    kubectl = shlex.join([*cluster._kubectl, f"--namespace={workspace.namespace}"])
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", f'kubectl() {{ command {kubectl} "$@"; }}\n{script}'],
        cwd=home,
        env=os.environ | {"TRAINER_IMAGE": cluster.trainer_image},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_api_server_takes_every_example_and_every_job_in_the_manual(cluster, workspace):
    jobs, examples = list(manual.jobs()), manual.REPOSITORY / "examples"
    options = ("--dry-run=server", "--validate=strict", "--output=name", f"--namespace={workspace.namespace}")

    from_pages = cluster.kubectl("create", "--filename=-", *options, stdin="\n".join(map(json.dumps, jobs)))
    from_files = cluster.kubectl("create", f"--filename={examples}", *options)

    assert len(from_pages.stdout.split()) == len(jobs) > 0
    assert len(from_files.stdout.split()) >= len(list(examples.glob("*.yaml"))) > 0


def test_data_goes_onto_the_volume_and_the_model_and_report_come_off(
    cluster, workspace, undisturbed, tmp_path
):
    volume = workspace.claim("training-data")
    volume.put(undisturbed.path, "runs/default/demo")
    (tmp_path / "examples").symlink_to(manual.REPOSITORY / "examples")

    for heading in ("Put the data on the volume", "Take the model off"):
        follow(cluster, workspace, tmp_path, manual.commands("first-job.md", heading))

    assert volume.read("data/support.jsonl") == (tmp_path / "examples/data/support.jsonl").read_text()
    assert Folder(tmp_path).export() == undisturbed.export()
    page = Page((tmp_path / "report.html").read_text())
    assert (page.state, page.figures()["Step"]) == ("Succeeded", "18")


def test_paths_cannot_leave_the_volume(new_job, workspace):
    workspace.shell("mkdir rows; ln -s /proc/self/environ rows/a.txt")
    named = new_job("named", nodes=1, model={"chatTemplate": "../../etc/passwd"}).apply()
    linked = new_job("linked", nodes=1, data={"train": "rows"}).apply()

    assert (
        "spec.model.chatTemplate: ../../etc/passwd is outside the volume" in named.phase("Failed")["message"]
    )
    assert named.pods() == []
    status = linked.phase("Failed")
    assert status["message"].startswith("spec.data.train: /mnt/volume/rows/a.txt leads to /proc/")
    assert status["restarts"] == 0
