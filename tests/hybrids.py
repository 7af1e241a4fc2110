"""Tiny hybrids, and other models whose examples only our own layers keep apart."""

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

_DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_INDEXED = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS,
    "qwen4_text": _DELTA | _INDEXED,
    "qwen4_moe_text": _DELTA | _EXPERTS | _INDEXED | _NGRAMS,
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
OTHERS = {
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1, "sliding_window": 5},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 512,
        "sliding_window": 5,
        "vocab_size_per_layer_input": 400,
        "hidden_size_per_layer_input": 8,
    },
}


def build(folder, architecture, **changes):
    """Writes the model with convolutions and sinks that are strong enough to be felt."""
    settings = {"intermediate_size": 48} | (HYBRIDS | OTHERS)[architecture] | changes
    file = tiny.build_model(folder, architecture, **settings) / "model.safetensors"
    weights = load_file(file)
    for name in weights:
        if "conv" in name or name.endswith("sinks"):
            weights[name] = torch.randn_like(weights[name]) / 2
    save_file(weights, file, {"format": "pt"})
    return folder
