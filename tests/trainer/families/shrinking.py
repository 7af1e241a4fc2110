"""Makes a tiny random model of any architecture, by shrinking the sizes of its default configuration."""

import itertools
import re

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    logging,
)

from tests import tiny

LAYERS, VOCABULARY, MOST_PARAMETERS = 4, 336, 20_000_000
_NAMES_BY_SIZE = {
    1: "first_k_dense_replace n_group topk_group n_shared_experts num_shared_experts n_groups mamba_n_groups "
    "depth num_dense_layers moe_layer_start_index attn_layer_offset num_res_blocks n_input_layers "
    "n_output_layers loop_layer_index_start",
    2: "num_key_value_heads num_kv_heads num_global_key_value_heads num_experts_per_tok top_k_experts "
    "moe_topk moe_k moe_top_k linear_num_key_heads index_n_heads indexer_n_heads o_groups attn_layer_period "
    "swa_num_key_value_heads index_num_heads n_recurrent_layers n_layers_per_attn_res_block",
    3: "loop_layer_index_end",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_experts "
    "encoder_attention_heads num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "linear_num_heads swa_num_attention_heads",
    6: "sliding_window",
    8: "qk_rope_head_dim qk_nope_head_dim ssm_state_size mamba_d_state state_size chunk_size "
    "mamba_chunk_size mamba_num_heads mamba_n_heads rotary_dim",
    16: "head_dim v_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_head_dim mamba_d_head kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim "
    "hidden_size_per_layer_input kv_channels d_head swa_head_dim",
    32: "global_head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size shared_experts_intermediate_size "
    "moe_hidden_size base_channels latent_channels",
    64: "hidden_size n_embd d_model embed_dim out_hidden_size word_embed_proj_dim lru_width emb_dim "
    "embedding_size attention_hidden_size text_hidden_size projection_dim image_token_embed_dim "
    "projector_hidden_size projection_hidden_dim adapter_in_dim adapter_out_dim adapter_input_size "
    "hidden_size_global codebook_size num_embeddings encoder_hash_byte_group_vocab",
    128: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size mamba_d_ssm "
    "intermediate_size_mlp dense_intermediate_size dff d_ff mlp_dim d_inner mlp_only_intermediate_size",
    256: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
SIZES |= dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"), LAYERS)
_SECTIONS = {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
# What the sizes above do not settle, by the type of a configuration.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 128},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]},
    "ministral": {"head_dim": 16},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_vl_text": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
}


def _shrunk(config):
    """Returns the arguments of a configuration like this one."""
    settings = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in settings.copy().items():
        if name in config.sub_configs and isinstance(own := getattr(config, name), PreTrainedConfig):
            settings[name] = _shrunk(own)
        elif name in SIZES and type(value) is int and value > 0:
            settings[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == layers:  # Each kind of layer, and then again.
            kinds = [kind for kind, _ in itertools.groupby(value)]
            kinds = [kind for place, kind in enumerate(kinds) if kind not in kinds[:place]]
            settings[name] = list(itertools.islice(itertools.cycle(kinds), LAYERS))
        elif name == "per_layer_config":
            del settings[name]
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            settings[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = {"eos_token_id": 1, "pad_token_id": 0}.get(name, VOCABULARY - 1)
    if settings.get("kv_lora_rank"):  # Latent attention has a key for each head.
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if "rope_type" in (rope := settings.get("rope_parameters") or {}) and _has_sections(config, rope):
        settings["rope_parameters"] = rope | _SECTIONS
    if "initializer_range" in settings:
        settings["initializer_range"] = 0.05
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    return settings | CHANGES.get(config.model_type, {})


def _has_sections(config, rope):
    return "mrope_section" in rope or re.search(r"vl|glm\w*v|ocr|omni", config.model_type)


def auto_class(config):
    """As the model is published: with its tower, if it has one."""
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def text_generating_types():
    kinds = [
        *MODEL_FOR_CAUSAL_LM_MAPPING._model_mapping,
        *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING._model_mapping,
    ]
    return sorted({each for each in kinds if each in CONFIG_MAPPING})


def build(folder, model_type, **changes):
    logging.disable_progress_bar()
    kind = CONFIG_MAPPING[model_type]
    config = kind.from_dict(_shrunk(kind()) | changes)
    with torch.device("meta"):
        size = auto_class(config).from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if not weight.any() and ("bias" in name or weight.ndim > 1):  # A fault there would not show.
            torch.nn.init.normal_(weight, std=0.05)
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            weight.data /= 8  # Nothing else scales its scores, and rounding would grow tenfold in each step.
    model.save_pretrained(folder)
    tiny.build_tokenizer().save_pretrained(folder)
    return folder
