"""`validate`'s estimate of a GPU's memory, beside the peak of a real run."""

import json
import random
from importlib.util import find_spec

import pytest

from steadytune_trainer import cli
from steadytune_trainer.data.tokens.arrow_file import Tokens
from tests import tiny
from tests.fake_gpu.memory import planned_and_tracked
from tests.runs import merged

pytestmark = pytest.mark.gpu

# On a GPU, 220 million parameters: a step takes gigabytes, beside which the libraries' workspaces are small.
MODELS = {
    "cuda": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "vocab_size": 32768,
        "max_position_embeddings": 1024,
        "initializer_range": 0.02,
    },
    "cpu": {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 2048},
}
# Two kinds of block, one of them with a mixer, and experts in both.
HYBRID = {
    "architecture": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
PASS_TOKENS = {"cuda": 4096, "cpu": 256}
RECOMPUTED = {"nodes": 1, "training": {"activationCheckpointing": True}}
SHARDED_NF4 = {"nodes": 2, "model": {"quantization": {}}, "training": {"sharding": "full"}}


def write_rows(path, tokens):
    rng = random.Random(0)
    texts = (" ".join(rng.choices(tiny.WORDS, k=rng.randint(tokens // 2, tokens))) for _ in range(64))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.mark.parametrize(
    ("recipe", "changes", "family"),
    [
        pytest.param("full", RECOMPUTED, {}, id="full"),
        pytest.param("lora", SHARDED_NF4, {}, id="sharded-qlora"),
        pytest.param("lora", {"nodes": 1}, HYBRID, id="hybrid-experts"),
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_peak(
    device, new_run, once, tmp_path, capsys, record_property, recipe, changes, family
):
    settings = MODELS[device] | family
    model = once(
        f"for-memory-{family.get('architecture')}",
        lambda folder: tiny.build_model(folder, dtype="bfloat16", **settings),
    )
    job = {
        "model": {"name": str(model)},
        "data": {"train": str(write_rows(tmp_path / "rows.jsonl", PASS_TOKENS[device] // 8)), "eval": None},
        "training": {
            "epochs": 1,
            "batchSize": 32,
            "microBatchTokens": PASS_TOKENS[device],
            "learningRate": 1e-5,
            "warmupSteps": 0,
        },
        "checkpoint": {"enabled": False, "everySteps": None},
        "export": {"enabled": False},
    }
    run = new_run(recipe, **merged(job, changes)).start()
    card = ["--gpu-memory", "80Gi"] if device == "cpu" else []
    assert cli.main(["validate", str(run.home / "job.yaml"), "--json", *card]) == 0
    estimate = sum(json.loads(capsys.readouterr().out)["rankMemory"].values())

    ((peak, reserved),) = run.finish().details("finish", "peakGpuBytes", "reservedGpuBytes")
    if device == "cpu":  # It has no such counter, so the same job takes a step on the fake GPU.
        _, peak = planned_and_tracked(run.spec, Tokens(next(run.path.glob("tokens/train*.arrow"))).lengths)
    record_property("estimatedBytes", estimate)
    record_property("peakBytes", peak)
    record_property("reservedBytes", reserved)
    # The plan counts a mixer's code in torch, and its fast kernels keep less.
    has_fast_kernels = family and device == "cuda" and find_spec("fla")
    assert 0.9 * peak <= estimate <= (2 if has_fast_kernels else 1.1) * peak
