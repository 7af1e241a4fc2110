"""The CUDA path: NCCL, bf16, fp16, NF4, pinned snapshots on a side stream, deterministic, variable-length
and compiled kernels.
"""

import os

import pytest
import torch

from steadytune_trainer.data.examples import Example
from steadytune_trainer.model import attention
from steadytune_trainer.model.rows import summed_loss
from tests import plain, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


QLORA = {"model": {"quantization": {}}, "export": {"merge": True}}


@pytest.mark.parametrize(
    ("recipe", "changes", "training"),
    [
        ("full", {}, {}),
        ("lora", {}, {"sharding": "full"}),
        ("lora", QLORA, {"precision": "fp16"}),
        ("lora", QLORA, {"tensorParallel": 2, "activationCheckpointing": True}),
    ],
)
def test_a_killed_run_ends_bit_identical(new_run, recipe, changes, training):
    nodes = min(2, torch.cuda.device_count())
    if nodes < training.get("tensorParallel", 1):
        pytest.skip("needs two GPUs")
    devices = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"[: 2 * nodes - 1])}
    changes = changes | {"nodes": nodes, "training": training | {"deterministic": True}}
    whole, run = (new_run(recipe, devices, **changes) for _ in "ab")
    whole.start().finish()
    run.faults.add("kill", rank=nodes - 1, step=13, phase="backward")
    run.start().finish()

    assert "CUDA rank" in run.events("start")[0]["message"]
    assert run.details("start", "step")[1] >= 8
    run.assert_same_result(whole)


@pytest.mark.parametrize(
    ("recipe", "training"),
    [("full", {}), ("lora", {}), ("lora", {"compile": True}), ("full", {"sharding": "full"})],
)
def test_the_fast_kernels_give_the_losses_of_a_plain_loop(new_run, tmp_path, recipe, training):
    model = tiny.build_model(tmp_path / "model", "mistral", hidden_size=64, sliding_window=9)
    nodes = min(2, torch.cuda.device_count())
    devices = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"[: 2 * nodes - 1])}
    changes = {
        "model": {"name": str(model)},
        "data": {"shuffle": False},
        "training": training | {"epochs": 1, "weightDecay": 0.0, "schedule": "cosine"},
        **({"lora": {"dropout": 0.0}} if recipe == "lora" else {}),
    }
    run = new_run(recipe, devices, nodes=nodes, **changes).start().finish()

    assert "CUDA rank" in run.events("start")[0]["message"]
    assert run.details("start", "shortcuts") == [{"attentionPerExample": True, "chunkedLoss": True}]
    expected = [line["loss"] for line in plain.train(run)[1]]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, rel=0.02)


def test_a_pass_never_waits_for_the_device(tmp_path):
    model = plain.load(tiny.build_model(tmp_path, hidden_size=64)).to("cuda", torch.bfloat16)
    attention.switch(model, on=True)
    examples = [Example(list(range(2, 2 + length)), [False] + [True] * (length - 1)) for length in (30, 7)]

    for mode in ("default", "error"):  # The first pass loads the kernels.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            (loss := summed_loss(model, examples, "packed", model.device, chunked=True)).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert loss.isfinite()
