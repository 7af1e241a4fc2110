"""Recent models, as transformers' config classes and the sizes that their makers give."""

import json


def _sizes(hidden, heads, groups, head, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
    } | others


def _cycle(count, *kinds):
    return [kinds[number % len(kinds)] for number in range(count)]


def _multimodal(model_type, text, **others):
    return {
        "model_type": model_type,
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
    } | others


def _qwen3_moe(hidden, heads, inner):
    experts = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }
    return lambda blocks: _sizes(
        hidden, heads, 4, 128, 151936, model_type="qwen3_moe", num_hidden_layers=blocks, **experts
    )


def _qwen3(blocks):
    return _sizes(
        5120, 64, 8, 128, 151936, model_type="qwen3", num_hidden_layers=blocks, intermediate_size=25600
    )


def _qwen3_vl(blocks):
    return _multimodal(
        "qwen3_vl", _sizes(4096, 32, 8, 128, 151936, num_hidden_layers=blocks, intermediate_size=12288)
    )


def _qwen3_5(model_type, hidden, heads, groups, **others):
    def config(blocks):
        kinds = _cycle(blocks, *["linear_attention"] * 3, "full_attention")
        text = _sizes(
            hidden, heads, groups, 256, 248320, num_hidden_layers=blocks, layer_types=kinds, **others
        )
        return _multimodal(model_type, text)

    return config


def _gpt_oss(experts):
    others = {"model_type": "gpt_oss", "num_local_experts": experts, "intermediate_size": 2880}
    return lambda blocks: _sizes(2880, 64, 8, 64, 201088, num_hidden_layers=blocks, **others)


def _gemma4(blocks):
    others = {
        "num_hidden_layers": blocks,
        "layer_types": _cycle(blocks, *["sliding_attention"] * 5, "full_attention"),
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    return _multimodal("gemma4", _sizes(2816, 16, 8, 256, 262144, **others))


def _nemotron(blocks):
    others = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": ("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4)[:blocks],
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    }
    return _sizes(2688, 32, 2, 128, 131072, **others)


def _glm(blocks):
    others = {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": blocks,
        "indexer_types": ["full"] * 2 + _cycle(blocks - 2, "full", *["shared"] * 3),
        "n_routed_experts": 256,
    }
    return _sizes(6144, 64, 64, 192, 154880, **others)


def _deepseek(blocks):
    ratios = [0, 0, *_cycle(blocks - 2, 4, 128)]
    return _sizes(
        4096, 64, 1, 512, 129280, model_type="deepseek_v4", num_hidden_layers=blocks, compress_ratios=ratios
    )


_QWEN_EXPERTS = {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
# The config for a number of blocks, the real number, and the fewest among which each kind occurs.
MODELS = {
    "Qwen3-32B": (_qwen3, 64, 3),
    "Qwen3-30B-A3B": (_qwen3_moe(2048, 32, 768), 48, 3),
    "Qwen3-235B-A22B": (_qwen3_moe(4096, 64, 1536), 94, 3),
    "Qwen3-VL-8B": (_qwen3_vl, 36, 3),
    "Qwen3.5-27B": (
        _qwen3_5("qwen3_5", 5120, 24, 4, intermediate_size=17408, linear_num_value_heads=48),
        64,
        4,
    ),
    "Qwen3.5-35B-A3B": (_qwen3_5("qwen3_5_moe", 2048, 16, 2, **_QWEN_EXPERTS), 40, 4),
    "gpt-oss-20b": (_gpt_oss(32), 24, 4),
    "gpt-oss-120b": (_gpt_oss(128), 36, 4),
    "Gemma-4-26B-A4B": (_gemma4, 30, 6),
    "Nemotron-3-Nano-30B-A3B": (_nemotron, 52, 6),
    "GLM-5.2": (_glm, 78, 4),
    "DeepSeek-V4-Flash": (_deepseek, 43, 4),
}


def write_config(folder, name, *, whole):
    config, blocks, few = MODELS[name]
    (folder / "config.json").write_text(json.dumps(config(blocks if whole else few)))
    return folder
