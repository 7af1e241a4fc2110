"""The best checkpoint, early stopping, and runs that start from another."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from steadytune.errors import BadInput
from steadytune.records import digest
from tests import plain, tiny
from tests.forked import Forked
from tests.runs import merged

OVERFITTING = {
    "training": {"epochs": 40, "schedule": "constant", "learningRate": 0.005},
    "evaluation": {"earlyStopPatience": 3},
    "checkpoint": {"everySteps": 1000, "keepLast": 1},
    "export": {"select": "best"},
}


def scores(run):
    return {line["step"]: line["evalLoss"] for line in run.metrics() if "evalLoss" in line}


def best_step(run):
    return min(scores(run), key=scores(run).get)


@pytest.fixture(scope="module")
def overfitted(once, small_spec):
    spec = merged(small_spec, OVERFITTING)
    return Forked(once("overfitted", lambda home: Forked(home / "run", spec).run()) / "run", spec)


def test_a_run_stops_early_and_exports_its_best_step(overfitted):
    run, best = overfitted, best_step(overfitted)
    last = run.metrics()[-1]["step"]

    assert 2 < best == last - 6, "three evaluations, two steps apart, did not improve"
    assert run.details("earlyStop", "step", "bestStep") == [(last, best)]
    assert run.steps_saved() == [best, last]
    losses = scores(run)
    improved = [
        step for step, loss in losses.items() if all(loss < losses[each] for each in losses if each < step)
    ]
    # A best step that waits behind a running save is not written if a better one comes meanwhile.
    assert {best, last} <= set(run.details("commit", "step")) <= {*improved, last}
    exported = plain.mean_loss(plain.load_export(run), plain.examples(run, "eval"))
    assert exported == pytest.approx(losses[best], abs=1e-5)


def test_stops_during_evaluations_and_a_kill_during_the_export_change_nothing(new_job, overfitted):
    best, last = overfitted.steps_saved()
    run = new_job(OVERFITTING)
    for step in (best, best + 2, last):
        run.run({("evaluating", step): "stop"})
    run.run({("exporting", last): "kill"}).run()

    assert run.details("start", "step") == [0, best, best + 2, last, last]
    assert run.steps_saved() == [best, last]
    run.assert_same_result(overfitted)


def test_more_patience_lets_a_stopped_run_go_on(overfitted, tmp_path):
    run = Forked(shutil.copytree(overfitted.path, tmp_path / "run"), overfitted.spec)
    run.run(evaluation={"earlyStopPatience": 4})

    assert run.metrics()[-1]["step"] == overfitted.metrics()[-1]["step"] + 2


def test_a_damaged_best_checkpoint_is_not_exported(overfitted, tmp_path, command):
    run = Forked(shutil.copytree(overfitted.path, tmp_path / "run"), overfitted.spec)
    best, last = run.steps_saved()
    tiny.flip_bit(next(run.checkpoints()[0].glob("*.safetensors")))

    named = command("export", run.path, "--output", tmp_path / "named", "--step", best)
    assert (named.status, (tmp_path / "named").exists()) == (2, False)
    result = command("export", run.path, "--output", tmp_path / "out", "--step", "best")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert f"the best step is {best}, but its checkpoint is damaged" in result.err
    assert f"The best that is intact is step {last}." in result.err
    shutil.rmtree(run.path / "model")
    with pytest.raises(BadInput, match=f"spec.export.select: the best step is {best}, but"):
        run.run()
    assert not (run.path / "model").exists()


def test_the_list_of_checkpoints_shows_their_evaluation_loss(overfitted, command):
    listed = json.loads(command("checkpoints", overfitted.path, "--json").out)

    assert [each["evalLoss"] for each in listed] == [
        scores(overfitted)[step] for step in overfitted.steps_saved()
    ]


def test_a_manifest_without_the_loops_state_still_resumes_and_exports(new_job, command, tmp_path):
    whole, run = new_job().run(), new_job().run({("forward", 3): "stop"})
    for path in (each / "manifest.json" for each in run.checkpoints()):
        content = {
            key: value
            for key, value in json.loads(path.read_text()).items()
            if key not in ("loop", "checksum")
        }
        path.write_text(json.dumps(content | {"checksum": digest(content)}))

    assert command("export", run.path, "--output", tmp_path / "out").out.startswith("Model of step 3 ")
    run.run().assert_same_result(whole)


def test_saves_by_epoch_and_a_schedule_with_a_ratio_and_a_floor(new_job):
    training = {"epochs": 5, "schedule": "linear", "warmupRatio": 0.15, "minLearningRate": 0.001}
    run = new_job(training=training, checkpoint={"everySteps": 1000, "everyEpochs": 2}).run()

    assert run.details("commit", "step") == [4, 8, 10]
    falling = [0.003 - 0.002 * past / 8 for past in range(8)]
    assert [line["learningRate"] for line in run.metrics()] == pytest.approx([0, 0.0015, *falling])


@pytest.fixture(scope="module")
def first_run(once, small_spec):
    spec = merged(
        small_spec, {"lora": {"rank": 2}, "data": {"shuffle": True}, "training": {"epochs": 3}, "nodes": 2}
    )
    return Forked(once("first-run", lambda home: Forked(home / "run", spec).run()) / "run", spec)


def test_restoring_all_goes_on_as_the_other_run_did_and_soon_does_without_it(new_job, first_run, tmp_path):
    source = shutil.copytree(first_run.path, tmp_path / "source")
    run = new_job(first_run.spec, startFrom={"run": "source", "step": 2, "restore": "all"})
    run.run({("forward", 3): "stop"})
    shutil.rmtree(source)
    run.run()

    assert run.details("commit", "step")[0] == 2
    assert run.curve() == first_run.curve()[2:]
    assert run.export() == first_run.export()


@pytest.mark.parametrize(("restore", "counted"), [("weights", 0), ("optimizer", 4)])
def test_a_new_run_begins_at_step_0_with_the_weights_of_another(
    new_job, first_run, tmp_path, restore, counted, command
):
    rows = tiny.write_data(tmp_path / "next.jsonl", 3, seed=3)
    run = new_job(
        first_run.spec,
        startFrom={"run": str(first_run.path), "step": 4, "restore": restore},
        data={"train": str(rows)},
        training={"epochs": 1},
        nodes=1,
    ).run()

    assert run.steps_saved() == [0, 1]
    # Its data is the other run's evaluation data.
    assert run.metrics()[0]["loss"] == pytest.approx(scores(first_run)[4], abs=1e-5)
    state = load_file(next(run.checkpoints()[0].glob("*.safetensors")))
    assert {tensor.item() for name, tensor in state.items() if name.endswith(".step")} == {counted}
    assert {bool(tensor.any()) for name, tensor in state.items() if name.endswith("exp_avg_sq")} == {
        counted > 0
    }


@pytest.mark.parametrize(
    ("start_from", "changes", "message"),
    [
        ({"run": "nowhere"}, {}, "nowhere is not a run folder"),
        ({"step": 3}, {}, "no checkpoint at step 3. Steps with a checkpoint: 2, 4, 6."),
        ({}, {"lora": None}, "run `steadytune export --merge` on it"),
        ({}, {"lora": {"alpha": 64}}, "rank 2 and alpha 4"),
        ({}, {"lora": {"targets": ["q_proj"]}}, "down_proj.lora_A.weight is [2, 128] there and absent here"),
        ({"restore": "all"}, {"training": {"batchSize": 2}}, "spec.training.batchSize differs"),
        ({"restore": "all"}, {"data": {"trainOn": "all"}}, "the tokenized data differs"),
        ({"restore": "all"}, {"training": {"epochs": 1}}, "begins at step 6, past the 2 steps"),
    ],
)
def test_a_start_that_cannot_work_is_refused(new_job, first_run, start_from, changes, message):
    run = new_job(first_run.spec, changes, startFrom={"run": str(first_run.path)} | start_from, nodes=1)

    with pytest.raises(BadInput, match=re.escape(message)):
        run.run()
    assert not (run.path / "run.json").exists()


def test_an_adapter_is_not_put_on_other_base_weights(new_job, first_run, model_of):
    model = {"name": model_of(initializer_range=0.2)}

    with pytest.raises(BadInput, match="belongs to other base weights"):
        new_job(first_run.spec, model=model, startFrom={"run": str(first_run.path)}, nodes=1).run()
