"""A mixture of experts on the CUDA path: grouped products, NF4 stacks and the router's loss, under FSDP."""

import pytest

from tests import plain, tiny
from tests.forked import Forked
from tests.runs import merged, tiny_spec

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", [{}, {"quantization": {}}], ids=["LoRA", "QLoRA"])
def test_a_mixture_has_a_plain_loops_losses(tmp_path, device, model):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
    folder, data = (
        tiny.build_model(tmp_path / "model", "mixtral", **sizes),
        tiny.write_data(tmp_path / "rows.jsonl"),
    )
    training = {
        "epochs": 1,
        "weightDecay": 0.0,
        "schedule": "cosine",
        "precision": "bf16",
        "sharding": "full",
    }
    training |= {"learningRate": 1e-3, "routerLoss": 1e-6, "activationCheckpointing": True}
    changes = {"model": model, "lora": {"rank": 4}, "data": {"shuffle": False}, "training": training}
    run = Forked(tmp_path / "run", merged(tiny_spec(folder, data), changes), device=device).run()

    for line, expected in zip(run.metrics(), plain.train(run)[1], strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=0.02)
        assert line["gradNorm"] == pytest.approx(expected["gradNorm"], rel=0.2)
        assert 1 <= line["expertLoad"] <= 2
