"""Models that are published in FP8 or MXFP4."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.model.base import dequantizing
from steadytune_trainer.model.base.weights import BaseWeights
from steadytune_trainer.model.skeleton import Skeleton, bare_model
from steadytune_trainer.preflight.estimate import estimate
from steadytune_trainer.runtime.grid import Grid
from tests import plain, releases, tiny
from tests.releases import EXPERTS, SIZES, compressed_tensors
from tests.runs import merged

UP = "model.layers.0.mlp.up_proj.weight"
DEEPSEEK = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
DEEPSEEK |= {"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
DEEPSEEK |= {"index_n_heads": 2, "index_head_dim": 16}
SETTINGS = {
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v4": DEEPSEEK,
}


@pytest.fixture
def original(model_of, tmp_path):
    def copy(architecture="qwen3", name="release"):
        settings = SIZES | SETTINGS.get(architecture, {})
        return shutil.copytree(model_of(architecture, **settings), tmp_path / name)

    return copy


def weights_of(folder):
    return BaseWeights(folder, bare_model(folder, False))


def assert_same_weights(folder, expected, dtype=torch.float32):
    ours = weights_of(folder)
    assert not ours.unused
    for name, weight in expected.named_parameters():
        assert torch.equal(ours.read(name, dtype).to(weight.dtype), weight), name


@pytest.mark.parametrize(
    ("architecture", "quantize"),
    [
        pytest.param("qwen3", releases.fp8, id="blocks"),
        pytest.param("qwen3", releases.fp8_per_tensor, id="tensors"),
        pytest.param("qwen3", partial(releases.fp8, scale_type=torch.float8_e8m0fnu), id="ue8m0"),
        pytest.param("qwen3", partial(releases.fp8, block=(1, 32), scale_type=torch.uint8), id="ue8m0 bytes"),
        pytest.param("qwen3_moe", releases.fp8, id="experts one by one"),
        pytest.param("mixtral", releases.fp8, id="renamed experts"),
        pytest.param("deepseek_v4", releases.fp8_with_fp4_experts, id="FP4 experts"),
        pytest.param("gpt_oss", releases.mxfp4, id="MXFP4"),
    ],
)
def test_weights_are_those_that_transformers_dequantizes(original, monkeypatch, architecture, quantize):
    monkeypatch.setattr(dequantizing, "CHUNK_ITEMS", 700)  # So that chunks end inside blocks.
    folder = quantize(original(architecture))

    for dtype in (torch.float32, torch.bfloat16):
        assert_same_weights(folder, plain.load(folder, dtype=dtype), dtype)


def test_stacked_experts_have_the_values_that_they_have_one_by_one(original):
    folder = releases.fp8(original("qwen3_moe"))
    expected = plain.load(folder)

    def stack(weights):
        for layer in range(2):
            experts = f"model.layers.{layer}.mlp.experts"
            for suffix in ("", "_scale_inv"):
                gate, up, down = (
                    torch.stack([weights.pop(f"{experts}.{n}.{part}_proj.weight{suffix}") for n in range(11)])
                    for part in ("gate", "up", "down")
                )
                weights[f"{experts}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
                weights[f"{experts}.down_proj{suffix}"] = down
        return weights

    assert_same_weights(releases.edit(folder, stack), expected)


def test_fp4_is_also_read_in_its_own_type(original):
    as_bytes = releases.fp8_with_fp4_experts(original("mixtral", "bytes"))
    typed = releases.fp8_with_fp4_experts(original("mixtral"), torch.float4_e2m1fn_x2)

    assert_same_weights(typed, plain.load(as_bytes))


@pytest.mark.parametrize(
    ("section", "block"),
    [
        (compressed_tensors(), (1, 64)),
        (compressed_tensors(strategy="tensor"), (128, 64)),
        (compressed_tensors(strategy="block", block_structure=[48, 48]), (48, 48)),
        ({"quant_method": "fbgemm_fp8"}, (1, 64)),
        # The last block is cut short. The columns could also be taken for two even blocks.
        ({"quant_method": "fp8", "weight_block_size": [48, 48]}, (48, 48)),
    ],
)
def test_each_code_is_multiplied_by_the_scale_of_its_block(original, section, block):
    folder = releases.with_weight_scales(original(), section, block)
    stored = load_file(folder / "model.safetensors")
    scales = releases.spread(torch.atleast_2d(stored[f"{UP}_scale"]), block, (128, 64))

    assert torch.equal(weights_of(folder).read(UP), stored[UP].float() * scales)


def test_compressed_tensors_rounds_to_the_type_of_its_scales(original):
    folder = releases.with_weight_scales(original(), compressed_tensors(), (1, 64))
    releases.edit(folder, lambda weights: weights | {f"{UP}_scale": weights[f"{UP}_scale"].bfloat16()})
    stored = load_file(folder / "model.safetensors")

    assert torch.equal(weights_of(folder).read(UP), stored[UP].bfloat16() * stored[f"{UP}_scale"])


def test_the_parts_of_a_table_share_a_scale(original):
    parts = {f"table.shard_{n}.weight": torch.full((2, 3), n + 1.0).to(releases.FP8) for n in range(2)}
    parts["table.weight_scale"] = torch.tensor([0.25])
    unused = weights_of(releases.edit(releases.fp8(original()), lambda weights: weights | parts)).unused

    assert [each.read().unique().item() for each in unused.values()] == [0.25, 0.5]


def without_scales(weights):
    return {name: each for name, each in weights.items() if name != f"{UP}_scale_inv"}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (without_scales, {}, f"{UP} is quantized, but its files have no scales"),
        (lambda w: without_scales(w) | {UP: w[UP].view(torch.int8)}, {}, "its files have no scales"),
        (lambda w: w | {f"{UP}_scale_inv": torch.ones(7, 2)}, {}, "shape [7, 2], which is no known layout"),
        (None, {"quantization_config": None}, "config.json has no quantization_config"),
    ],
)
def test_codes_are_never_taken_for_values(original, change, settings, message):
    folder = releases.edit(releases.fp8(original()), change, **settings)

    with pytest.raises(BadInput, match=re.escape(message)):
        weights_of(folder)


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4}, "a method that its config.json does not name"),
        (compressed_tensors("pack-quantized", type="int", num_bits=4), "(int4, pack-quantized)"),
        (compressed_tensors("nvfp4-pack-quantized", num_bits=4), "(float4, nvfp4-pack-quantized)"),
        (compressed_tensors(symmetric=False), "zero points"),
        (compressed_tensors() | {"transform_config": {"config_groups": {}}}, "rotated weights"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
@pytest.mark.parametrize("in_text_config", [False, True])
def test_other_methods_are_refused_by_name(tmp_path, section, named, in_text_config):
    settings = {"quantization_config": section}
    config = {"model_type": "gemma3"} | ({"text_config": settings} if in_text_config else settings)
    (tmp_path / "config.json").write_text(json.dumps(config))

    with pytest.raises(BadInput, match=f"quantized with .*{re.escape(named)}.* only FP8 and MXFP4"):
        bare_model(tmp_path, False)


def test_the_plan_needs_no_weights_and_is_that_of_the_original(original, command, small_spec, tmp_path):
    def plan(folder, precision):
        spec = merged(small_spec, {"model": {"name": str(folder)}, "export": {"precision": precision}})
        job = tiny.write_job(tmp_path / "job.yaml", spec)
        (folder / "model.safetensors").unlink()
        result = command("validate", job, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out) | {"warnings": None}  # They name the folder.

    assert plan(releases.mxfp4(original("gpt_oss")), "auto") == plan(original("gpt_oss", "plain"), "bf16")


def test_the_plan_has_the_memory_in_which_a_rank_dequantizes(original):
    def host_bytes(folder):
        spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "lora": {}})
        skeleton = Skeleton.build(folder, spec, with_weights=False)
        return estimate(skeleton, spec, Grid.of(spec), np.array([9]), "bf16", on_gpu=True).host_bytes

    release = releases.mxfp4(original("gpt_oss"))
    largest = weights_of(release).read("model.layers.0.mlp.experts.gate_up_proj", torch.bfloat16)

    assert host_bytes(release) - host_bytes(original("gpt_oss", "plain")) == largest.nbytes


def assert_plain_bf16(folder):
    config = (folder / "config.json").read_text()
    assert "quantization_config" not in config
    assert "expert_dtype" not in config
    assert "float32" not in config
    weights = load_file(folder / "model.safetensors")
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}
    assert not [name for name in weights if re.search(r"scale|_blocks", name)]


def assert_rounded(exported, trained):
    expected = trained.state_dict()
    for name, weight in exported.state_dict().items():
        torch.testing.assert_close(weight, expected[name], rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "quantize", "nodes"),
    [
        pytest.param("qwen3", releases.fp8_per_tensor, 1, marks=pytest.mark.long),
        pytest.param("mixtral", releases.fp8_with_fp4_experts, 2, marks=pytest.mark.long),
        pytest.param("gpt_oss", releases.mxfp4, 2, marks=pytest.mark.long),
    ],
)
def test_full_training_resumes_and_exports_a_plain_model(new_job, original, architecture, quantize, nodes):
    model = {"name": str(quantize(original(architecture)))}
    run = new_job(model=model, nodes=nodes, training={"epsilon": 1e-4}).run({("forward", 3): "stop"}).run()

    trained, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    assert_plain_bf16(run.path / "model")
    assert_rounded(plain.load_export(run), trained)


@pytest.mark.parametrize(
    ("architecture", "quantize"),
    [("qwen3", releases.fp8), pytest.param("gpt_oss", releases.mxfp4, marks=pytest.mark.long)],
)
def test_an_adapter_loads_on_the_release_and_merges_into_it(new_job, original, architecture, quantize):
    model = {"name": str(quantize(original(architecture)))}
    lora = {"rank": 4, "targets": ["q_proj", "o_proj"]}
    run = new_job(model=model, lora=lora, export={"merge": True}, training={"epsilon": 1e-4}).run()

    trained, expected = plain.train(run)
    plain.assert_same_losses(run.metrics(), expected)
    example = plain.examples(run)[0]
    logits = plain.logits(plain.load_export(run), example)
    torch.testing.assert_close(logits, plain.logits(trained, example), atol=1e-3, rtol=0)
    assert_plain_bf16(run.path / "merged")
    assert_rounded(plain.load_export(run, "merged"), trained.merge_and_unload())


@pytest.mark.long
def test_qlora_is_as_on_the_dequantized_model(new_job, original):
    release, dequantized = releases.fp8(original()), original(name="dequantized")
    values = plain.load(release).state_dict()
    releases.edit(dequantized, lambda weights: {name: values[name] for name in weights})
    export = {"merge": True, "precision": "fp32"}
    ours, theirs = (
        new_job(model={"name": str(each), "quantization": {}}, lora={"rank": 4}, export=export).run()
        for each in (release, dequantized)
    )

    assert [line["loss"] for line in ours.metrics()] == [line["loss"] for line in theirs.metrics()]
    files = [load_file(run.path / "merged/model.safetensors") for run in (ours, theirs)]
    torch.testing.assert_close(*files, rtol=0, atol=0)


@pytest.mark.long
def test_a_tower_is_exported_dequantized(new_job, original):
    folder = original()
    text = AutoConfig.from_pretrained(folder).to_dict()
    text = {name: text[name] for name in (*SIZES, "vocab_size", "num_attention_heads", "num_key_value_heads")}
    text |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    releases.fp8(folder, names=r"(up_proj|linear_fc1)\.weight$")
    expected = plain.load(folder, dtype=torch.bfloat16, auto_class=AutoModelForImageTextToText)
    settings = json.loads((folder / "config.json").read_text())
    text = settings["text_config"] | {"quantization_config": settings["quantization_config"]}
    releases.edit(folder, text_config=text, quantization_config=None)
    run = new_job(model={"name": str(folder)}).run()

    assert_plain_bf16(run.path / "model")
    exported = plain.load(run.path / "model", dtype=torch.bfloat16, auto_class=AutoModelForImageTextToText)
    torch.testing.assert_close(*(m.model.visual.state_dict() for m in (exported, expected)), rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(run.path / "model").dtype == torch.bfloat16
