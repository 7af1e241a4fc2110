"""The CUDA path: NCCL, bf16, fp16, NF4, pinned snapshots on a side stream, deterministic kernels."""

import os

import pytest
import torch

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
    whole, run = (new_run(recipe, None, devices, **changes) for _ in "ab")
    whole.start().finish()
    run.faults.add("kill", rank=nodes - 1, step=13, phase="backward")
    run.start().finish()

    assert "CUDA rank" in run.events("start")[0]["message"]
    assert run.details("start", "step")[1] >= 8
    run.assert_same_result(whole)
