"""A run that is ruined fails and says how to go back. One that only meets harder rows does not."""

import random
from functools import partial

import pytest
import yaml

from steadytune.errors import BadInput
from tests import tiny
from tests.gpu.broken import ruins_a_step
from tests.pages import Page
from tests.runs import parse_lines
from tests.trainer.data.reading import write_rows

LOSS = """
def scaled(log_probs, fields):
    return -log_probs.mean() * float(fields["factor"])
"""
RUINOUS_STEP = 9


@pytest.fixture
def job(new_job):
    training = {"epochs": None, "maxSteps": 200, "batchSize": 3, "learningRate": 1e-4, "schedule": "constant"}
    return lambda *parts: new_job({"training": training, "checkpoint": {"keepLast": 1}}, *parts)


def diverge(run, step=RUINOUS_STEP):
    with pytest.raises(AssertionError, match="Diverged") as failure:
        run.run(prepare=partial(ruins_a_step, step))
    return str(failure.value).partition("Diverged: ")[2]


def test_a_ruined_run_fails_early_and_its_lines_go_back(job, command, tmp_path):
    run = job({"nodes": 2})
    message = diverge(run)

    assert message.startswith("The run has diverged since step 10. On the rows of step 1, the loss was")
    assert run.metrics()[-1]["step"] == 29
    assert not (run.path / "model").exists()
    refusal = command("export", run.path, "--output", tmp_path / "model")
    assert (refusal.status, "the run diverged at step 10" in refusal.err) == (2, True)

    lines = yaml.safe_load(message.partition("write under spec:\n")[2])
    assert (lines["startFrom"]["step"], lines["training"]) == (8, {"learningRate": 2.5e-5})
    assert "skipSteps: [10]" in message
    second = job(lines, {"training": {"maxSteps": 12}}).run()
    assert [line["step"] for line in second.metrics()] == [9, 10, 11, 12]
    assert second.metrics()[-1]["loss"] < run.metrics()[0]["loss"] + 1

    assert command("report", run.path, second.path, "--output", tmp_path / "both.html").status == 0
    ruined, healthy = Page((tmp_path / "both.html").read_text()).rows("Results")
    assert {f"{run.metrics()[-1]['loss']:.4f}", "2 (diverged at step 29)"} <= set(ruined)
    assert "none" in healthy


def test_a_run_that_its_last_update_ruins_exports_nothing(job):
    run = job({"training": {"maxSteps": RUINOUS_STEP}})

    for _ in range(2):
        assert "diverged since step 9" in diverge(run)
    assert (run.steps_saved(), (run.path / "model").exists()) == ([8], False)


def test_a_ruined_run_is_not_exported_by_making_it_shorter(job):
    run = job().run({("forward", 14): "stop"}, prepare=partial(ruins_a_step, RUINOUS_STEP))

    with pytest.raises(AssertionError, match="diverged since step 10"):
        run.run(training={"maxSteps": 14})


@pytest.fixture
def in_order(new_job, tmp_path):
    """One row in each step, whose loss is multiplied by that step's factor."""

    def make(factors, **training):
        rows = parse_lines(tiny.write_data(tmp_path / "plain", len(factors)).read_text())
        (tmp_path / "losses.py").write_text(LOSS)
        rows = write_rows(
            tmp_path / "rows.jsonl", [a | {"factor": b} for a, b in zip(rows, factors, strict=True)]
        )
        data = {"train": str(rows), "eval": None, "extraFields": ["factor"]}
        training = {"loss": "losses.py:scaled", "batchSize": 1, "epochs": 1} | training
        return new_job({"data": data, "training": training, "checkpoint": {"everySteps": 100}})

    return make


def test_harder_rows_to_the_very_end_are_no_divergence_and_the_check_changes_no_bit(in_order):
    factors = [1] * 5 + [20] * 25
    run = in_order(factors, divergencePatience=3).run()

    assert min(line["loss"] for line in run.metrics()[5:]) > 5 * run.metrics()[0]["loss"]
    run.assert_same_result(in_order(factors, divergencePatience=1000).run())


@pytest.mark.parametrize("seed", range(2))
def test_parts_that_make_the_model_forget_each_other_are_no_divergence(new_job, tmp_path, seed):
    words = random.Random(seed).sample(tiny.WORDS, 3)
    rows = [{"prompt": "red", "completion": f"{word} " * 8} for word in words for _ in range(30)]
    data = {"train": str(write_rows(tmp_path / "parts.jsonl", rows[:62])), "eval": None}
    training = {"batchSize": 1, "epochs": 1, "learningRate": 0.01, "schedule": "constant"}

    assert new_job(data=data, training=training, checkpoint={"everySteps": 100}).run().export()


def test_a_step_that_is_named_is_left_out_as_one_that_is_not_finite(in_order):
    factors = [1, 1, "NaN", 1, 1, 1]
    run = in_order(factors, skipSteps=[3]).run({("forward", 4): "stop"}).run()

    assert run.details("skipped", "step", "rows") == [(3, [{"file": "rows.jsonl", "row": "line 3"}])]
    run.assert_same_result(in_order(factors, skipBadSteps=1).run())
    with pytest.raises(BadInput, match=r"skipSteps was \[3\] and is now \[3, 4\]"):
        run.run(training={"skipSteps": [4, 3]})


def test_a_changed_loss_is_refused_before_it_runs(in_order, command, tmp_path):
    run = in_order([1] * 4)
    run.run({("forward", 2): "stop"}, nodes=2)
    (tmp_path / "losses.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{LOSS}")

    with pytest.raises(BadInput, match=r"losses\.py:scaled\) has changed"):
        run.run()
    refusal = command("validate", tiny.write_job(tmp_path / "job.yaml", run.spec), "--output", run.path)
    assert "has changed" in refusal.err
    assert not (tmp_path / "ran").exists()
