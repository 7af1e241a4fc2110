"""Model files as they come, the code that comes with some, and numbers at the edge of their type."""

import itertools
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from steadytune.errors import BadInput
from steadytune_trainer.train import trainer
from tests import plain, tiny
from tests.forked import Forked


@pytest.fixture
def edited(model_of, tmp_path):
    def edit(change=lambda weights: weights, architecture="llama", **config):
        folder = shutil.copytree(model_of(architecture), tmp_path / "edited")
        save_file(
            change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"}
        )
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | config)
        )
        return {"name": str(folder)}

    return edit


EMBEDDING = "model.embed_tokens.weight"


def under_the_heads_name(weights):
    return {name.replace(EMBEDDING, "lm_head.weight"): each for name, each in weights.items()}


def with_a_head_of_its_own(weights):
    return weights | {"lm_head.weight": weights[EMBEDDING].flip(0)}


def with_the_tie_stored_twice(weights):
    return weights | {"lm_head.weight": weights[EMBEDDING].clone()}


def without_the_prefix(weights):
    return {name.removeprefix("model."): each for name, each in weights.items()}


@pytest.mark.parametrize(
    "change", [under_the_heads_name, with_a_head_of_its_own, with_the_tie_stored_twice, without_the_prefix]
)
def test_weights_are_found_as_transformers_finds_them(new_job, edited, change):
    run = new_job(model=edited(change)).run()

    _, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    exported = plain.load_export(run)
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (
        change is not with_a_head_of_its_own
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 3}, "its files lack 9 of the model's weights, such as model.layers.2."),
        ({"intermediate_size": 64}, "is [64, 128] in its files, but config.json makes it [64, 64]"),
        ({"quantization_config": {"quant_method": "gptq"}}, "this model is quantized with gptq"),
    ],
)
def test_files_that_do_not_make_the_model_are_refused(new_job, edited, config, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        new_job(model=edited(**config)).run()


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(new_job, edited):
    model = edited(lambda weights: weights | {EMBEDDING: weights[EMBEDDING][:100].clone()}, vocab_size=100)

    with pytest.raises(BadInput, match="the model has embeddings for only 100"):
        new_job(model=model).run()


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open({witness!r}, "a").close()


class HalvedConfig(LlamaConfig):
    model_type = "halved"


class HalvedModel(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits * 0
        return output
"""


def test_a_models_own_code_runs_only_when_asked_for(new_job, edited, tmp_path, command):
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.HalvedModel"}
    model = edited(model_type="halved", auto_map=classes)
    (Path(model["name"]) / "halved.py").write_text(CODE.format(witness=str(tmp_path / "witness")))
    run = new_job(model=model, nodes=2)

    with pytest.raises(BadInput, match=r"set spec\.model\.trustRemoteCode to true"):
        run.run()
    assert not (tmp_path / "witness").exists()
    run.run(model={"trustRemoteCode": True})

    vocabulary = json.loads((run.path / "model/config.json").read_text())["vocab_size"]
    assert run.metrics()[0]["loss"] == pytest.approx(math.log(vocabulary))
    assert (run.path / "model/halved.py").exists()
    job = tiny.write_job(tmp_path / "job.yaml", run.spec)
    for arguments in (
        ["preview", job],
        ["validate", job],
        ["export", run.path, "--output", tmp_path / "out"],
    ):
        assert command(*arguments).status == 0


def scale_up_quickly():
    trainer.FIRST_LOSS_SCALE, trainer.CALM_STEPS = 2.0**24, 2


def test_an_overflow_in_fp16_skips_no_step_and_the_loss_scale_is_saved(new_job):
    whole, run = (
        new_job(training={"precision": "fp16", "epochs": 4}, checkpoint={"everySteps": 1}) for _ in "ab"
    )
    whole.run(prepare=scale_up_quickly)
    run.run({("forward", 3): "stop"}, scale_up_quickly).run({("forward", 6): "stop"}, scale_up_quickly)

    scales = [line["lossScale"] for line in whole.metrics()]
    assert max(scales) < 2**24
    assert any(later > earlier for earlier, later in itertools.pairwise(scales))
    _, expected = plain.train(whole)
    assert [line["loss"] for line in whole.metrics()] == pytest.approx(
        [e["loss"] for e in expected], rel=0.01
    )
    run.run(prepare=scale_up_quickly).assert_same_result(whole)


def test_a_model_that_fp16_cannot_hold_is_told_to_use_bf16(new_job, edited):
    model = edited(lambda weights: weights | {EMBEDDING: weights[EMBEDDING] * 1e7})

    with pytest.raises(AssertionError, match=r"FloatingPointError: .* spec\.training\.precision bf16"):
        new_job(model=model, training={"precision": "fp16"}).run()


def test_bf16_keeps_updates_that_bf16_weights_would_lose(new_job, model_of):
    model = Path(model_of(dtype="bfloat16"))
    training = {"precision": "bf16", "learningRate": 2e-5}
    run = new_job(model={"name": str(model)}, training=training, export={"precision": "fp32"}).run()

    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in (model, run.path / "model"))
    assert (before.float() != after).float().mean() > 0.99


def test_a_save_that_cannot_work_is_found_before_step_1(small_spec, tmp_path):
    run = Forked(tmp_path / "run", small_spec)
    run.path.mkdir()
    (run.path / "checkpoints").symlink_to(tmp_path / "an-unmounted-disk")

    with pytest.raises(BadInput, match=r"A trial save failed: .*checkpoints"):
        run.run(nodes=2)
    assert run.metrics() == []
