"""Spikes, gradients of zero, and steps that are not finite."""

import random

import pytest

from steadytune.status.job import Trouble
from steadytune.store.manifest import Health
from steadytune_trainer.train.trainer import Trainer
from steadytune_trainer.train.watching import health
from tests import plain, tiny
from tests.runs import parse_lines
from tests.trainer.data.reading import write_rows

LOSS = """
def scaled(log_probs, fields):
    return -log_probs.mean() * float(fields["factor"])
"""


def alarms(losses):
    state = Health()
    return [each.step for step, loss in enumerate(losses, 1) for each in health.observe(state, step, loss, 1)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        pytest.param([5.7, 29.8, 31, 28], [2], id="at once"),
        pytest.param([5.7, 8, 12, 20, 29], [4], id="in a few steps"),
        pytest.param([1.0, 1.1] * 10 + [2.5] + [1.0] * 12 + [9] * 50, [21, 34], id="twice"),
        pytest.param([1.0] * 20 + [1 + n / 20 for n in range(60)], [66], id="slowly"),
        pytest.param([0.01] * 20 + [0.3], [], id="near zero"),
        pytest.param([-5, -5.2, -4.9] * 9, [], id="negative"),
    ],
)
def test_a_spike_is_told_once(losses, expected):
    assert alarms(losses) == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_loss_that_falls_is_no_spike(seed):
    rng = random.Random(seed)

    assert alarms([(0.6 + 1 / (1 + n / 20)) * rng.lognormvariate(0, 0.25) for n in range(2000)]) == []


def test_an_alarm_ends_after_ten_calm_steps():
    state = Health()
    for step in range(1, 14):
        health.observe(state, step, 1, step != 3)

    assert [bool(health.current(state, Trouble.ZERO_GRADIENT, step)) for step in (12, 13)] == [True, False]


@pytest.fixture
def with_factors(new_job, tmp_path):
    """Twelve steps of one row each, whose loss is multiplied by its step's factor."""

    def make(factors, **changes):
        rows = parse_lines(tiny.write_data(tmp_path / "plain", 12).read_text())
        rows = [row | {"factor": factors.get(step, "1")} for step, row in enumerate(rows, 1)]
        (tmp_path / "losses.py").write_text(LOSS)
        data = {
            "train": str(write_rows(tmp_path / "rows.jsonl", rows)),
            "eval": None,
            "extraFields": ["factor"],
        }
        training = {"loss": "losses.py:scaled", "batchSize": 1, "epochs": 1}
        return new_job(
            {"data": data, "training": training, "checkpoint": {"everySteps": 1, "keepLast": 2}}, changes
        )

    return make


def test_a_spike_and_a_zero_gradient_name_their_rows_and_keep_a_way_back(with_factors):
    run = with_factors({4: "6", 9: "0"}).run({("forward", 6): "stop"}).run()

    assert run.details("lossSpike", "step", "rows") == [(4, [{"file": "rows.jsonl", "row": "line 4"}])]
    assert (
        "step 9 is zero, so it teaches nothing. That step has rows.jsonl, line 9."
        in (run.events("zeroGradient")[0]["message"])
    )
    assert run.steps_saved() == [2, 3, 7, 8, 11, 12]


def find_step_5_finite():
    def accumulate(trainer, tokens, step, accumulate=Trainer.accumulate):
        return accumulate(trainer, tokens, 4 if step == 5 else step)

    Trainer.accumulate = accumulate


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_that_is_not_finite_is_skipped_once_that_is_allowed(with_factors, precision):
    changes = {
        "nodes": 2,
        "checkpoint": {"keepLast": 12, "everySteps": 4},
        "training": {"precision": precision},
    }
    run = with_factors({5: "NaN"}, **changes)
    with pytest.raises(AssertionError, match=r"step 5, on rows.jsonl, line 5\. .*skipBadSteps to 1 or more"):
        run.run()

    run.run({("forward", 7): "kill"}, training={"skipBadSteps": 1}).run(prepare=find_step_5_finite)

    assert run.details("skipped", "step", "rows") == [(5, [{"file": "rows.jsonl", "row": "line 5"}])]
    assert [line["step"] for line in run.metrics() if "loss" not in line] == [5]
    run.assert_same_result(with_factors({5: "Infinity"}, **changes).run(training={"skipBadSteps": 3}))


def test_a_skipped_step_changes_nothing(with_factors):
    run = with_factors({5: "NaN"}, training={"skipBadSteps": 1}, checkpoint={"keepLast": 12}).run()

    before, after = (next(path.glob("*.safetensors")).read_bytes() for path in run.checkpoints()[3:5])
    assert before == after


@pytest.mark.parametrize("nodes", [1, 2])
def test_samples_change_no_bit_and_are_what_the_export_would_say(new_job, model_of, nodes):
    from transformers import AutoTokenizer

    job = {
        "model": {"name": model_of(attention_dropout=0.1)},
        "nodes": nodes,
        "training": {"sharding": "full"},
    }
    run = new_job(job, evaluation={"samplePrompts": ["red cat", "<b>"], "sampleTokens": 6}).run()

    without = new_job(job).run()
    assert [line | {"samples": 0} for line in run.curve()] == [
        line | {"samples": 0} for line in without.curve()
    ]
    assert run.export() == without.export()
    assert [line["step"] for line in run.metrics() if "samples" in line] == [2, 4]
    model, tokenizer = plain.load_export(run).eval(), AutoTokenizer.from_pretrained(run.path / "model")
    for each in run.metrics()[-1]["samples"]:
        chat = [{"role": "user", "content": each["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=6, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        assert each["response"] == tokenizer.decode(written).removesuffix("<|end|>")


def test_the_metrics_of_a_step(new_job):
    run = new_job(training={"epochs": 15, "learningRate": 0.01}, checkpoint={"everySteps": 30}, nodes=2).run()

    model, examples, lines = plain.load_export(run), plain.examples(run, "eval"), run.metrics()
    hits = [
        likeliest == token
        for each in examples
        for likeliest, token, trained in zip(
            plain.logits(model, each)[0].argmax(-1).tolist(), each.tokens[1:], each.trained[1:], strict=False
        )
        if trained
    ]
    assert 0 < lines[-1]["evalTokenAccuracy"] == pytest.approx(sum(hits) / len(hits))
    assert lines[0]["tokenAccuracy"] < 0.1 < lines[-2]["tokenAccuracy"]
    assert [line["epoch"] for line in lines[:3]] == [0.5, 1, 1.5]
    assert all(line["tokensPerSecond"] > 0 and line["peakMemoryBytes"] > 1e7 for line in lines)
