"""Which run a folder holds, and who may touch it."""

import shutil

import pytest

from tests import tiny
from tests.runs import merged, steadytune

pytestmark = pytest.mark.long


def contents(folder):
    """Without TensorBoard's files, which trail the run."""
    paths = (path for path in folder.rglob("*") if path.parent.name != "tensorboard")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def finished(new_run, undisturbed):
    """A copy of a finished run, with copies of its model and data under other paths."""
    run = new_run(nodes=1)
    shutil.copytree(undisturbed().path, run.path)
    shutil.copytree(run.spec["model"]["name"], run.home / "base")
    shutil.copy(run.spec["data"]["train"], run.home / "rows.jsonl")
    run.spec = merged(run.spec, {"model": {"name": "base"}, "data": {"train": "rows.jsonl"}})
    return run


def test_a_finished_run_stays_as_it_is_and_can_be_made_longer(finished, undisturbed):
    tiny.flip_bit(next(finished.path.glob("tokens/train-*")), 900)
    finished.start().finish()
    finished.assert_same_result(undisturbed())

    finished.start(training={"epochs": 4}).finish()
    assert finished.details("start", "step", "totalSteps") == [(0, 18), (18, 18), (18, 24)]
    assert finished.curve()[:18] == undisturbed().curve()
    assert finished.curve()[18]["learningRate"] > finished.curve()[17]["learningRate"]
    assert finished.export() != undisturbed().export()
    assert "schedule follows the new length" in finished.events("length")[0]["message"]


def test_other_settings_are_named_and_the_folder_is_not_touched(finished):
    before = contents(finished.path)
    finished.start(training={"learningRate": 0.5, "seed": 42}, lora={"rank": 3, "dropout": 0.2}).finish(2)

    assert (
        "another recipe: spec.lora.dropout was 0.1 and is now 0.2; "
        "spec.training.learningRate was 0.003 and is now 0.5."
    ) in finished.stderr
    assert contents(finished.path) == before


@pytest.mark.parametrize(
    ("file", "named"),
    [("rows.jsonl", "spec.data.train"), ("base/model.safetensors", "differs in model.safetensors")],
)
def test_changed_content_is_named(finished, undisturbed, file, named):
    tiny.flip_bit(finished.home / file)
    finished.start(training={"epochs": 4}).finish(2)

    assert named in finished.stderr.splitlines()[-1]
    finished.assert_same_result(undisturbed())
    assert len(finished.checkpoints()) == 3


def test_a_live_run_keeps_others_out_but_its_copy_is_free(new_run, undisturbed, tmp_path):
    run = new_run()
    gate = run.faults.add("gate", 0, step=6)
    run.start().reach(gate)
    run.committed(4)
    run.until(lambda: len(run.metrics()) == 5, "the log has caught up")
    before = contents(run.path)

    second = steadytune("run", run.home / "job.yaml", "--output", run.path)
    assert second.returncode == 2
    assert "another live job is using" in second.stderr
    assert contents(run.path) == before

    copy = new_run(output=shutil.copytree(run.path, tmp_path / "copy")).start().finish()
    assert copy.details("start", "step") == [0, 4]
    copy.assert_same_result(undisturbed())


def test_an_attempt_that_has_a_successor_commits_and_deletes_nothing(new_run):
    run = new_run(checkpoint={"keepLast": 1})
    gate = run.faults.add("gate", 0, step=6)
    run.start().reach(gate)
    run.committed(4)
    (run.path / "attempts/0002").mkdir()
    gate.unlink()
    run.finish(2)

    assert "another job has taken over" in run.stderr
    assert [path.name for path in run.path.glob("checkpoints/*")] == ["step-00000004-attempt-0001"]
    assert len(run.checkpoints()) == 1
