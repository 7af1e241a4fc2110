"""The estimate of a GPU's memory against torch's tracker, on models of real widths and few layers."""

import json

import pytest

from tests.fake_gpu import recent
from tests.fake_gpu.memory import planned_and_tracked
from tests.runs import merged

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
}
LORA, RECOMPUTED = {"lora": {}}, {"training": {"activationCheckpointing": True}}
SHARDED = {"processesPerNode": 8, "training": {"sharding": "full"}}


@pytest.mark.parametrize(
    ("parts", "config", "per_rank"),
    [
        pytest.param([], {"tie_word_embeddings": True}, 16, id="full, alone"),
        pytest.param([{"processesPerNode": 8}], {}, 10, id="full, resident, with a short second pass"),
        pytest.param([SHARDED], {}, 16, id="full, sharded"),
        pytest.param([SHARDED, RECOMPUTED], {"vocab_size": 128256}, 1, id="the peak is at the last gradient"),
        pytest.param([SHARDED, {"training": {"tensorParallel": 2}}], {}, 8, id="tensor parallel"),
        pytest.param([{"lora": {"dropout": 0.1}}], {}, 8, id="LoRA with dropout"),
        pytest.param([LORA, SHARDED, RECOMPUTED], {"vocab_size": 128256}, 1, id="the peak is at a gather"),
        pytest.param([LORA, {"model": {"quantization": {}}}, RECOMPUTED], {}, 8, id="QLoRA"),
        pytest.param([LORA, {"training": {"recomputedBlocks": 2}}], {}, 8, id="some blocks are recomputed"),
        pytest.param([LORA], {"model_type": "mixtral"}, 8, id="LoRA on stacked experts"),
    ],
)
def test_the_estimate_is_within_a_twentieth_of_the_tracked_peak(tmp_path, parts, config, per_rank):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
    job = {"model": {"name": str(tmp_path)}, "data": {"train": "unread"}, "training": {}}
    for part in parts:
        job = merged(job, part)
    examples = per_rank * job.get("processesPerNode", 1) // job["training"].get("tensorParallel", 1)

    plan, peak = planned_and_tracked(merged(job, {"training": {"batchSize": examples}}), [512] * examples)

    assert plan.memory.total == pytest.approx(peak, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("name", recent.MODELS)
def test_a_recent_model_s_estimate_is_within_a_tenth_even_without_its_weights(tmp_path, name):
    model, lengths = {"name": str(recent.write_config(tmp_path, name, whole=False))}, [1500, 500]
    job = {"model": model, "data": {"train": "unread"}, "training": {"batchSize": 2, "recomputedBlocks": 1}}

    plan, peak = planned_and_tracked(job | LORA, lengths)

    assert plan.untraced is None
    assert plan.memory.total - plan.memory.weights == pytest.approx(peak - plan.memory.weights, rel=0.1)
