"""Each preference loss gives its paper's numbers on any layout, and its reference survives every fault."""

import json
import os
import shutil
import signal
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid

from steadytune.errors import BadInput
from steadytune_trainer.train.setup import reference
from steadytune_trainer.train.trainer import Trainer
from tests import plain, tiny
from tests.pages import Page
from tests.trainer.train.test_layouts import LAYOUTS, RECIPES, column


@pytest.fixture(scope="session")
def pairs(once):
    home = once("pairs", lambda folder: [tiny.write_pairs(folder / f"{n}.jsonl", n, seed=n) for n in (6, 3)])
    return {"data": {"train": f"{home}/6.jsonl", "eval": f"{home}/3.jsonl"}, "preference": {}}


def by_the_paper(settings, start, model, pair):
    """The loss, and by how much the chosen response's reward leads."""
    name = settings.get("loss", "dpo")
    beta = settings.get("beta", 2 if name == "simpo" else 0.1)
    won, lost = (plain.token_log_probs(model, each) for each in pair.sequences)
    if name == "simpo":
        margin = beta * won.mean() - beta * lost.mean()
        return -logsigmoid(margin - settings.get("margin", 0.5)), margin
    if name == "orpo":
        odds = [each.mean().exp() / (1 - each.mean().exp()) for each in (won, lost)]
        return -won.mean() - beta * logsigmoid((odds[0] / odds[1]).log()), beta * (won.mean() - lost.mean())
    with torch.no_grad():
        won_before, lost_before = (plain.token_log_probs(start, each) for each in pair.sequences)
    total = torch.mean if settings.get("lengthNormalized") else torch.sum
    ratio = total(won - won_before) - total(lost - lost_before)
    return -logsigmoid(beta * ratio) if name == "dpo" else (ratio - 1 / (2 * beta)) ** 2, beta * ratio


def assert_follows_the_paper(run, start):
    judge = partial(by_the_paper, run.spec["preference"], start)
    model, expected = plain.train(run, lambda *each: judge(*each)[0], deepcopy(start))
    lines = run.metrics()
    assert lines[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert lines[0]["gradNorm"] == pytest.approx(expected[0]["gradNorm"], rel=1e-4)
    assert column(lines, "loss") == pytest.approx(column(expected, "loss"), rel=1e-4, abs=1e-4)
    with torch.no_grad():
        losses, margins = torch.tensor([judge(model, each) for each in plain.examples(run, "eval")]).T
    assert lines[-1]["evalLoss"] == pytest.approx(losses.mean().item(), rel=1e-3)
    assert lines[-1]["evalRewardMargin"] == pytest.approx(margins.mean().item(), abs=1e-3)
    assert lines[-1]["evalRewardAccuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize(
    ("settings", "recipe", "ranks"),
    [
        ({}, "full", "sharded"),
        ({"beta": 0.5}, "nf4", "sharded+tensor"),
        ({"loss": "ipo", "beta": 0.5}, "lora", "one"),
        ({"loss": "ipo", "lengthNormalized": True}, "lora", "resident"),
        ({"loss": "simpo", "margin": 1}, "full", "tensor"),
        ({"loss": "orpo"}, "lora", "copies"),
    ],
    ids=str,
)
def test_losses_and_gradients_are_the_papers(new_job, pairs, settings, recipe, ranks):
    training = {"learningRate": 3e-4, "microBatchTokens": 120}
    run = new_job(pairs, LAYOUTS[ranks], RECIPES[recipe], preference=settings, training=training).run()

    assert_follows_the_paper(run, plain.untrained(run))
    assert (run.path / "reference.bin").exists() == (settings.get("loss") not in ("simpo", "orpo"))
    assert run.metrics()[2]["rewardMargin"] > run.metrics()[0]["rewardMargin"], "the same pairs again"


def test_a_model_that_is_padded_and_has_no_shortcut_follows_the_paper_too(new_job, pairs, model_of):
    run = new_job(pairs, model={"name": model_of("bloom")}, training={"learningRate": 3e-4}).run()

    assert run.details("start", "rows") == ["padded"]
    assert_follows_the_paper(run, plain.untrained(run))


def test_the_models_own_dropout_is_off(new_job, pairs, model_of):
    run = new_job(pairs, model={"name": model_of("gpt2", resid_pdrop=0.5)}, training={"epochs": 1}).run()

    assert run.metrics()[0]["rewardMargin"] == pytest.approx(0, abs=1e-5)


def killed_in_the_third_batch():
    real, calls = Trainer.response_log_probs, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    reference.KEEP_SECONDS, reference.WRITING_SHARE, Trainer.response_log_probs = 0, 1e9, counted


def test_kills_in_the_reference_and_in_training_change_no_bit(new_job, pairs):
    settings = {"lora": {"rank": 2, "dropout": 0.1}, "training": {"batchSize": 2}}
    whole = new_job(pairs, **settings).run()

    run = new_job(pairs, **settings).run({("never", 0): "kill"}, killed_in_the_third_batch)
    run.run({("backward", 5): "kill"}, in_place=True).run()

    assert run.details("reference", "pairs", "kept") == [(9, 4)]
    assert len(run.events("data")) == 2, "the rows are tokenized once"
    assert run.details("start", "step")[1] > 0
    run.assert_same_result(whole)
    assert "Reward accuracy" in Page.of(run.path).text("Loss")


@pytest.fixture
def second_stage(new_job, pairs):
    first = new_job(RECIPES["lora"]).run()
    start = {"startFrom": {"run": str(first.path)}, "training": {"learningRate": 3e-4}}
    return first, partial(new_job, pairs, RECIPES["lora"], start)


def test_the_reference_is_the_run_that_it_starts_from(second_stage):
    first, new_job = second_stage
    start = plain.load_export(first)
    for name, weight in start.named_parameters():
        weight.requires_grad_(".lora_" in name)

    assert_follows_the_paper(new_job().run(), start)


@pytest.mark.parametrize("damage", [tiny.flip_bit, lambda path: path.unlink()], ids=["flipped", "deleted"])
def test_a_lost_reference_is_made_again_from_the_starting_point(second_stage, damage):
    _, new_job = second_stage
    run = new_job().run({("forward", 2): "stop"})
    damage(run.path / "reference.bin")

    run.run().assert_same_result(new_job().run())
    assert any("computed again" in each["message"] for each in run.events("warning"))


def test_it_is_not_made_again_from_other_weights(second_stage):
    first, new_job = second_stage
    run = new_job().run({("forward", 2): "stop"})
    shutil.move(run.path / "reference.bin", run.path / "kept")
    first.run(training={"epochs": 3})

    with pytest.raises(BadInput, match="no longer gives the weights that this run began with"):
        run.run()
    shutil.move(run.path / "kept", run.path / "reference.bin")
    assert run.run().details("start", "step") == [0, 2]


def test_the_commands_show_the_pairs(new_job, pairs, command, tmp_path):
    job = tiny.write_job(tmp_path / "job.yaml", new_job(pairs).spec)

    (line,) = map(json.loads, command("preview", job, "--json", "--limit=1").out.splitlines())
    assert {side: list(each) for side, each in line.items()} == {
        "chosen": ["tokens", "trained"],
        "rejected": ["tokens", "trained"],
    }
    assert "Example 1, rejected:" in command("preview", job).out
    plan = command("validate", job).out
    assert "6 examples (preference pairs)" in plan
    assert "dpo with beta 0.1" in plan
