"""Packed hybrids on CUDA, with whichever fast kernels are installed."""

import pytest

from steadytune_trainer.model import mixers
from steadytune_trainer.model.probe import PROBE_TOKENS
from tests import hybrids, tiny
from tests.forked import Forked
from tests.gpu.test_training import gaps_to_a_plain_loop, is_rounding
from tests.runs import merged, tiny_spec

pytestmark = pytest.mark.gpu


def lets_mixers_see_the_whole_row():
    """Except in the probe, which would turn packing off."""

    def begin(hybrid, *arguments, real=mixers.Mixers._begin_row):
        real(hybrid, *arguments)
        if max(hybrid._lengths, default=0) > PROBE_TOKENS:
            hybrid._lengths = []

    mixers.Mixers._begin_row = begin


@pytest.mark.parametrize("fault", [None, lets_mixers_see_the_whole_row])
def test_a_hybrid_trains_as_a_plain_loop_unless_it_leaks(tmp_path, device, fault, record_property):
    model = hybrids.build(
        tmp_path / "model", "qwen3_5_text", linear_key_head_dim=32, linear_value_head_dim=32
    )
    training = {"epochs": 1, "weightDecay": 0.0, "schedule": "cosine", "precision": "bf16"}
    training |= {"learningRate": 3e-4, "microBatchTokens": 200}
    spec = tiny_spec(model, tiny.write_data(tmp_path / "rows.jsonl"), training=training)
    lora = {"rank": 4, "targets": ["in_proj_qkv", "out_proj", "v_proj"]}
    spec = merged(spec, {"data": {"shuffle": False}, "nodes": 1, "lora": lora})

    run = Forked(tmp_path / "run", spec, device=device).run(prepare=fault)
    record_property("gaps", gaps := gaps_to_a_plain_loop(run))
    record_property("shortcuts", run.details("start", "shortcuts"))

    assert run.details("start", "rows") == ["packed"]
    assert is_rounding(gaps) == (fault is None), gaps
