"""The base model's tokenizer, configuration and longest input."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from steadytune import spec
from steadytune.errors import BadInput

DEFAULT_MAX_LENGTH = 2048


def unusable(part: str, error: Exception) -> BadInput:
    reason = " ".join(str(error).split())
    return BadInput(f"spec.model.name: transformers cannot load its {part}: {reason:.400}")


def load_config(folder: Path) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unusable("configuration", error) from None
    return config


def load(folder: Path, template: Path | None) -> PreTrainedTokenizerBase:
    load_config(folder)  # Its errors are the clearer ones.
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unusable("tokenizer", error) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInput(f"spec.model.name: {folder} has no tokenizer. Save the model's tokenizer there too.")
    if template:
        try:
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(f"spec.model.chatTemplate: {template} is not UTF-8. Save it as UTF-8.") from None
    return tokenizer


def max_length(folder: Path, data: spec.Data) -> int:
    limit: int | None = getattr(load_config(folder).get_text_config(), "max_position_embeddings", None)
    if limit and data.max_length and data.max_length > limit:
        raise BadInput(
            f"spec.data.maxLength: the model takes at most {limit} tokens. Lower it to that or less."
        )
    return data.max_length or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
