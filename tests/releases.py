"""Quantizes a tiny model's files in place, in the layouts that models are published in."""

import json
import math
import re

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

FP8 = torch.float8_e4m3fn
PROJECTIONS = r"(q_proj|k_proj|v_proj|gate_proj|up_proj|down_proj|\.w[123])(\.weight)?$"
"""It leaves `o_proj` alone, as releases leave some layers."""
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "dtype": "bfloat16"}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def edit(folder, change=None, **settings):
    if change:
        weights = change(load_file(folder / "model.safetensors"))
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def spread(scales, block, shape):
    """Returns the scale of each value."""
    wide = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def as_fp8(weight, block, exponents=False):
    """Returns codes and scales. No two scales are alike, so that a wrong one shows."""
    block = [size or whole for size, whole in zip(block, weight.shape[-2:], strict=True)]
    grid = [math.ceil(whole / size) for size, whole in zip(block, weight.shape[-2:], strict=True)]
    scales = weight.abs().max().float() / 448 * (2 + 14 * torch.rand(*weight.shape[:-2], *grid))
    if exponents:
        scales = scales.log2().round().exp2()
    codes = (weight.float() / spread(scales, block, weight.shape)).to(FP8)
    return codes, scales.to(torch.float8_e8m0fnu) if exponents else scales


def random_fp4(*shape):
    """Returns bytes with two codes each, and an exponent for every 32 values."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(120, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def quantize(folder, store, section, names=PROJECTIONS):
    """`store` takes a weight's name and values, and returns the tensors that stand for it."""

    def change(weights):
        torch.manual_seed(1)
        chosen = [name for name in weights if re.search(names, name)]
        assert chosen
        for name in chosen:
            weights |= store(name, weights.pop(name))
        return weights

    return edit(folder, change, quantization_config=section)


def fp8(folder, block=(16, 32), scale_type=None, names=PROJECTIONS):
    """With a `scale_type`, the scales are powers of two."""

    def store(name, weight):
        codes, scales = as_fp8(weight, block, exponents=bool(scale_type))
        return {name: codes, f"{name}_scale_inv": scales.view(scale_type or scales.dtype)}

    section = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    return quantize(folder, store, section | ({"scale_fmt": "ue8m0"} if scale_type else {}), names)


def fp8_per_tensor(folder):
    def store(name, weight):
        codes, scale = as_fp8(weight, (None, None))
        activations = name.replace(".weight", ".activation_scale")
        return {name: codes, f"{name}_scale_inv": scale.squeeze().bfloat16(), activations: torch.ones(())}

    section = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return quantize(folder, store, section)


def fp8_with_fp4_experts(folder, code_type=torch.int8):
    """As DeepSeek-V4 is published."""

    def store(name, weight):
        if ".experts." in name:
            codes, scales = random_fp4(*weight.shape)
            codes = codes.view(code_type)
        else:
            codes, scales = as_fp8(weight, (16, 16), exponents=True)
        return {name: codes, name.replace(".weight", ".scale"): scales.view(torch.float8_e8m0fnu)}

    section = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    names = r"(\.w[123]|wq_a|wq_b|wo_a|wo_b|q_proj)\.weight$"
    return edit(quantize(folder, store, section, names), expert_dtype="fp4")


def mxfp4(folder):
    def store(name, weight):
        codes, scales = random_fp4(*weight.mT.shape)
        return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}

    section = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return quantize(folder, store, section, r"experts\.(gate_up|down)_proj$")


def compressed_tensors(packing="float-quantized", **weights):
    """Returns the section of config.json."""
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*o_proj"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def with_weight_scales(folder, section, block):
    """As compressed-tensors and FBGEMM store FP8."""

    def store(name, weight):
        codes, scales = as_fp8(weight, block)
        return {name: codes, f"{name}_scale": scales.flatten() if scales.numel() == 1 else scales}

    return quantize(folder, store, section)


def build_fp8(folder):
    return fp8(tiny.build_model(folder, "qwen3", **SIZES))


def build_gpt_oss(folder):
    return mxfp4(tiny.build_model(folder, "gpt_oss", **SIZES, **EXPERTS))
