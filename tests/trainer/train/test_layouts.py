"""Every architecture, recipe and precision gives plain transformers' numbers on every layout, and resumes."""

import itertools

import pytest
import torch

from tests import plain
from tests.runs import merged


def layout(nodes, processes, tensor=1, sharding="full"):
    training = {"tensorParallel": tensor, "sharding": sharding}
    return {"nodes": nodes, "processesPerNode": processes, "training": training}


LAYOUTS = {
    "one": layout(1, 1),
    "sharded": layout(3, 1),
    "tensor": layout(1, 2, tensor=2),
    "sharded+tensor": layout(2, 2, tensor=2),
    "hybrid": layout(2, 2, sharding="hybrid"),
    "copies": layout(2, 1, sharding="hybrid"),
    "hybrid+tensor": layout(2, 2, tensor=2, sharding="hybrid"),
    "resident": layout(3, 1, sharding="auto"),
    "resident+tensor": layout(2, 2, tensor=2, sharding="auto"),
}
RECIPES = {
    "full": {},
    "lora": {"lora": {"rank": 2}, "export": {"merge": True}},
    "nf4": {"lora": {"rank": 2}, "export": {"merge": True}, "model": {"quantization": {}}},
}
ARCHITECTURES = ("llama", "gemma", "gemma2", "qwen2", "qwen3", "mistral", "gpt2", "mixtral")
SAMPLE = [
    ("llama", "tied", "sharded+tensor", "nf4", "fp32"),
    ("llama", "untied", "sharded", "full", "fp32"),
    ("gemma", "tied", "tensor", "lora", "fp32"),
    ("gemma", "untied", "hybrid", "full", "bf16"),
    ("gemma2", "tied", "one", "full", "fp32"),
    ("gemma2", "untied", "sharded", "nf4", "bf16"),
    ("qwen2", "tied", "hybrid+tensor", "full", "fp32"),
    ("qwen2", "untied", "tensor", "nf4", "fp16"),
    ("qwen3", "tied", "sharded+tensor", "full", "fp32"),
    ("mistral", "tied", "one", "lora", "fp16"),
    ("mistral", "untied", "copies", "lora", "fp32"),
    ("gpt2", "tied", "tensor", "full", "fp32"),
    ("gpt2", "untied", "tensor", "nf4", "fp32"),
    ("mixtral", "tied", "sharded", "lora", "fp32"),
    ("mixtral", "untied", "tensor", "full", "fp32"),
    ("llama", "tied", "one", "full", "bf16"),
    ("qwen3", "untied", "resident", "full", "bf16"),
    ("mistral", "tied", "resident+tensor", "nf4", "fp32"),
]


def whole_matrix():
    """Each model on each layout: in full in fp32, and with the other recipes and precisions in turn."""
    others = itertools.cycle(
        [*itertools.product(("lora", "nf4"), ("fp32", "bf16", "fp16")), ("full", "bf16"), ("full", "fp16")]
    )
    for case in itertools.product(ARCHITECTURES, ("tied", "untied"), LAYOUTS):
        yield from [(*case, "full", "fp32"), (*case, *next(others))]


def pytest_generate_tests(metafunc):
    if "tie" in metafunc.fixturenames:
        cases = list(whole_matrix()) if metafunc.config.getoption("whole_matrix") else SAMPLE
        metafunc.parametrize(("architecture", "tie", "ranks", "recipe", "precision"), cases)


def column(lines, name):
    return [line[name] for line in lines]


def test_a_run_matches_plain_transformers(new_job, model_of, architecture, tie, ranks, recipe, precision):
    model = {"name": model_of(architecture, tie_word_embeddings=tie == "tied")}
    run = new_job(LAYOUTS[ranks], RECIPES[recipe], model=model, training={"precision": precision}).run()
    reference, expected = plain.train(run)

    lines, exact = run.metrics(), precision == "fp32"
    tolerance = {"abs": 1e-4} if exact else {"rel": 0.01}
    assert run.details("start", "rows") == ["packed"]
    assert run.details("start", "shortcuts") == [{"attentionPerExample": True, "chunkedLoss": True}]
    assert column(lines, "loss") == pytest.approx(column(expected, "loss"), rel=0.01)
    if exact:
        plain.assert_same_losses(lines, expected)
    assert lines[0]["gradNorm"] == pytest.approx(expected[0]["gradNorm"], rel=1e-4 if exact else 0.05)
    assert column(lines, "learningRate") == pytest.approx(column(expected, "learningRate"))
    assert column(lines, "tokens") == column(expected, "tokens")

    held_out = plain.examples(run, "eval")
    for folder in ("model", "merged") if "lora" in run.spec else ("model",):
        exported = plain.load_export(run, folder)
        assert plain.mean_loss(exported, held_out) == pytest.approx(lines[-1]["evalLoss"], **tolerance)
        assert (exported.get_output_embeddings().weight is exported.get_input_embeddings().weight) == (
            tie == "tied"
        )
        if exact:
            ours, theirs = (plain.logits(each, held_out[0]) for each in (exported, reference))
            torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)
    (planned,), (*_, real) = run.details("plan", "checkpointBytes"), run.details("commit", "bytes")
    assert planned == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize(
    ("split", "training"),
    [
        pytest.param("train", {"microBatchTokens": 1}, id="no mean of means over unequal micro-batches"),
        pytest.param("train", {"batchSize": 4}, id="a short last step is not scaled down"),
        pytest.param("train[:2]", {}, id="fewer examples than ranks, in evaluation too"),
    ],
)
def test_the_loss_is_per_trained_token_of_the_whole_step(new_job, split, training):
    run = new_job(data={"split": split, "evalSplit": "train[:2]"}, training=training, nodes=3).run()

    model, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    assert column(run.metrics(), "gradNorm") == pytest.approx(column(expected, "gradNorm"), rel=1e-3)
    assert run.metrics()[-1]["evalLoss"] == pytest.approx(
        plain.mean_loss(model, plain.examples(run, "eval")), abs=1e-3
    )


def test_a_model_in_which_packed_examples_leak_is_padded(new_job, model_of):
    run = new_job(
        model={"name": model_of("bloom")}, training={"schedule": "linear", "warmupSteps": 1}, nodes=2
    ).run()

    _, expected = plain.train(run)
    assert run.details("start", "rows") == ["padded"]
    plain.assert_same_losses(run.metrics(), expected)
    assert column(run.metrics(), "learningRate") == pytest.approx(column(expected, "learningRate"))


@pytest.mark.parametrize(
    ("ranks", "recipe", "precision"),
    [
        ("sharded+tensor", "nf4", "fp16"),
        ("hybrid+tensor", "lora", "bf16"),
        ("hybrid", "full", "fp16"),
        ("tensor", "full", "bf16"),
        ("one", "full", "fp16"),
        ("resident", "lora", "bf16"),
    ],
)
def test_a_killed_run_ends_bit_identical(new_job, model_of, ranks, recipe, precision):
    changes = {
        "model": {"name": model_of(attention_dropout=0.1)},
        "training": {"precision": precision, "activationCheckpointing": True},
        "checkpoint": {"everySteps": 1},
        **({} if recipe == "full" else {"lora": {"dropout": 0.2}}),
    }
    whole, run = (new_job(LAYOUTS[ranks], RECIPES[recipe], changes) for _ in "ab")
    run.run({("backward", 4): "kill"}).run()

    assert run.details("start", "step")[1] >= 2
    run.assert_same_result(whole.run())


@pytest.mark.parametrize("recipe", ["full", "nf4"])
@pytest.mark.long
def test_checkpoints_move_between_layouts_and_folders(new_job, model_of, recipe, tmp_path):
    # The third of three ranks holds nothing of a rank-2 adapter, so some slices are empty.
    changes = {"model": {"name": model_of("qwen2")}, "data": {"shuffle": True}, "training": {"epochs": 3}}
    whole, run = (new_job(RECIPES[recipe], changes) for _ in "ab")
    order = ["hybrid", "tensor", "sharded", "sharded+tensor", "one", "hybrid+tensor"]
    for step, ranks in enumerate(order, 1):
        run.run({("forward", step): "stop"} if step < 6 else {}, **LAYOUTS[ranks])
        run.path = run.path.rename(tmp_path / f"moved-{step}")
        run.spec = merged(
            run.spec, {"training": {"microBatchTokens": 40 * step, "activationCheckpointing": step < 3}}
        )

    assert run.details("start", "step") == list(range(6))
    expected = whole.run().metrics()
    plain.assert_same_losses(run.metrics(), expected)
    assert column(run.metrics(), "tokens") == column(expected, "tokens")
    assert column(run.metrics(), "gradNorm") == pytest.approx(column(expected, "gradNorm"), rel=1e-3)
