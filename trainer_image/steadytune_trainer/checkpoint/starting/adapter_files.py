"""Finds the files of `spec.startFrom.adapter`, and refuses a kind of adapter that we cannot train."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steadytune.errors import BadInput
from steadytune.text import printable
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.selection import ADAPTER_CONFIG, ORIGIN, TOKENIZER_FILES
from steadytune_trainer.model.base.source import HUB, HUB_ID

FIELD = "spec.startFrom.adapter"
WEIGHTS = "adapter_model.safetensors"
MERGE = "Merge it into its base model with PEFT, and name that model in spec.model.name."
# Each of these changes what the tensors mean.
_UNSUPPORTED = ("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    config: dict[str, Any]
    token_indices: dict[str, list[int]]
    """The tokens whose rows it has trained, by the ending of a layer's name. The empty one fits any."""

    @classmethod
    def find(cls, written: str, root: Path, tell: Tell) -> Self:
        folder = _fetch(written, root, tell)
        try:
            config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            _check_kind(config)
            indices = config.get("trainable_token_indices") or {}
            by_layer = {"": indices} if isinstance(indices, list) else indices
            return cls(folder, config, {name: list(map(int, own)) for name, own in by_layer.items()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(folder, error) from None


def damaged(folder: Path, error: Exception) -> BadInput:
    return BadInput(f"{FIELD}: {folder} is damaged ({printable(repr(error), 200)}). Save the adapter again.")


def unsupported(config: dict[str, Any], name: str) -> BadInput:
    setting = printable(f"{name}: {json.dumps(config[name])}", 100)
    return BadInput(f"{FIELD}: steadytune cannot train an adapter with {setting}. {MERGE}")


def _fetch(written: str, root: Path, tell: Tell) -> Path:
    folder, (name, _, revision) = root / written, written.removeprefix(HUB).partition("@")
    if not folder.exists() and HUB_ID.fullmatch(name):
        from steadytune_trainer.hub import adapters  # Its client is slow to import.

        not_here = f"{FIELD}: there is no folder {folder}"
        needed, optional = [ADAPTER_CONFIG, WEIGHTS], [*TOKENIZER_FILES, ORIGIN]
        return adapters.fetch(name, revision or "main", needed, optional, not_here, tell)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise BadInput(
            f"{FIELD}: {folder} is no folder with an {ADAPTER_CONFIG}. Name the one that PEFT saved."
        )
    if not (folder / WEIGHTS).is_file():
        raise BadInput(f"{FIELD}: {folder} has no {WEIGHTS}. Load it with PEFT, and save it again.")
    return folder


def _check_kind(config: dict[str, Any]) -> None:
    found = [name for name in _UNSUPPORTED if config.get(name)]
    if config["peft_type"] != "LORA":
        found.append("peft_type")
    if config.get("bias", "none") != "none":
        found.append("bias")
    if str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        found.append("init_lora_weights")
    if found:
        raise unsupported(config, found[0])
