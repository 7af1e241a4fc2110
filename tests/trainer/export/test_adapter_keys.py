"""PEFT renames an adapter's keys as it loads them, and passes over those that then match no layer."""

import pytest
from peft import PeftModel
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming

from steadytune.errors import BadInput
from tests import plain, tiny
from tests.runs import merged
from tests.trainer.families import checking, shrinking


@pytest.mark.long
@pytest.mark.parametrize("family", ["laguna", "mistral_large4"])
def test_an_adapter_loads_whole_where_peft_renames_its_layers(new_job, tmp_path, family):
    if family not in shrinking.text_generating_types():
        pytest.skip("this transformers is too old")
    folder = shrinking.build(tmp_path / "model", family)
    job = {"model": {"name": str(folder)}, "lora": {"rank": 4}, "training": {"learningRate": 0.03}}

    run = new_job(job).run()
    later = new_job(job, startFrom={"adapter": str(run.path / "model")}, evaluation={"atStart": True}).run()

    trained = pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)
    loaded = PeftModel.from_pretrained(checking.load(folder), run.path / "model")
    assert plain.mean_loss(loaded, plain.examples(run, "eval")) == trained
    assert later.metrics()[0]["evalLoss"] == trained


def lose_a_layer(patch=None):
    """Gives Llama a rule after which no key of an adapter names a `v_proj`."""
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    rules = [WeightRenaming("v_proj.lora_", "lost.lora_")]
    (patch or pytest.MonkeyPatch()).setitem(
        conversion_mapping._checkpoint_conversion_mapping_cache, "llama", rules
    )


def test_an_adapter_that_peft_cannot_load_whole_is_refused(
    new_job, small_spec, command, tmp_path, monkeypatch
):
    def validate(**lora):
        return command("validate", tiny.write_job(tmp_path / "job.yaml", merged(small_spec, {"lora": lora})))

    lose_a_layer(monkeypatch)

    assert "such as model.layers.0.self_attn.v_proj. Name only other layers" in validate().err
    assert validate(targets=["q_proj"]).status == 0
    with pytest.raises(BadInput, match="without some of its layers"):
        new_job(lora={}).run(prepare=lose_a_layer)
