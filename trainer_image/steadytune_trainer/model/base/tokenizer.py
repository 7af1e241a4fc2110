"""The base model's tokenizer, configuration and longest input."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.text import shorten
from steadytune_trainer.model.base.source import locate_template

DEFAULT_MAX_LENGTH = 2048


def unusable(part: str, error: Exception) -> BadInput:
    reason = " ".join(str(error).split())
    if "trust_remote_code" in reason:
        return BadInput(
            f"spec.model.name: its {part} needs Python code that comes with the model. Read that code, and "
            "if you trust it, set spec.model.trustRemoteCode to true."
        )
    return BadInput(f"spec.model.name: transformers cannot load its {part}: {shorten(reason, 400)}")


def load_config(folder: Path, trust_code: bool = False) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
    except (OSError, ValueError, ImportError) as error:
        raise unusable("configuration", error) from None
    return config


def load(folder: Path, template: Path | None, trust_code: bool = False) -> PreTrainedTokenizerBase:
    load_config(folder, trust_code)  # Its errors are the clearer ones.
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_code
        )
    except (OSError, ValueError, ImportError) as error:
        raise unusable("tokenizer", error) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInput(f"spec.model.name: {folder} has no tokenizer. Save the model's tokenizer there too.")
    if template:
        tokenizer.chat_template = read_template(template)
    return tokenizer


def of_job(folder: Path, model: spec.Model, root: Path) -> PreTrainedTokenizerBase:
    return load(folder, locate_template(model, root), model.trust_remote_code)


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"spec.model.chatTemplate: {path} is not UTF-8. Save it as UTF-8.") from None


def max_length(folder: Path, data: spec.Data, trust_code: bool = False) -> int:
    limit: int | None = getattr(
        load_config(folder, trust_code).get_text_config(), "max_position_embeddings", None
    )
    if limit and data.max_length and data.max_length > limit:
        raise BadInput(
            f"spec.data.maxLength: the model takes at most {limit} tokens. Lower it to that or less."
        )
    return data.max_length or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
