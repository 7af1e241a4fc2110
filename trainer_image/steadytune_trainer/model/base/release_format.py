"""Tells from config.json how a published model is quantized, and refuses what cannot be read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from steadytune.text import shorten
from steadytune_trainer.hub.errors import BadModel
from steadytune_trainer.hub.selection import CONFIG
from steadytune_trainer.model.base.tokenizer import unusable

SECTION = "quantization_config"
COMPRESSED = "compressed-tensors"
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", COMPRESSED)
_WEIGHT_AND_SCALE = ("float-quantized", "naive-quantized", "mxfp8-quantized")
"""The formats of compressed-tensors that store nothing else."""
Json = dict[str, Any]


@dataclass(frozen=True)
class ReleaseFormat:
    method: str
    blocks: list[tuple[int, int]]
    """The rows and columns that share a scale, where config.json says so."""


def read(folder: Path) -> ReleaseFormat | None:
    """Returns None for a model that is not quantized."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        found = [_parse(part[SECTION]) for part in _parts(config) if part.get(SECTION)]
    except (ValueError, TypeError, AttributeError) as error:
        raise unusable("configuration", error) from None
    return found[0] if found else None


def remove_from_loaded(config: PreTrainedConfig) -> None:
    """Makes `config` describe the dequantized model."""
    vars(config).pop(SECTION, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            remove_from_loaded(part)


def remove_from_json(config: Json) -> None:
    """Makes the content of config.json describe the dequantized model."""
    parts = list(_parts(config))
    if not any(part.get(SECTION) for part in parts):
        return
    for part in parts:
        part.pop(SECTION, None)
        part.pop("expert_dtype", None)  # DeepSeek-V4 has it outside the section.


def _parts(config: Json) -> Iterator[Json]:
    """Yields the configuration and those inside it, such as a text model's."""
    yield config
    for name, part in config.items():
        if name != SECTION and isinstance(part, dict):
            yield from _parts(part)


def _parse(section: Json) -> ReleaseFormat:
    method = section.get("quant_method")
    if section.get("load_in_4bit") or section.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _METHODS:
        raise _refusal(str(method or f"a method that its {CONFIG} does not name"))
    if method == COMPRESSED:
        blocks = [weights.get("block_structure") for weights in _compressed_weights(section)]
    else:
        blocks = [section.get("weight_block_size", (128, 128))]
    sizes = [(int(rows), int(columns)) for rows, columns in filter(None, blocks)]
    if any(min(size) < 1 for size in sizes):
        raise ValueError(f"{SECTION} has a block size that is not positive")
    return ReleaseFormat(method, sizes)


def _compressed_weights(section: Json) -> list[Json]:
    """Returns how each group of layers stores its weights, all of which must be plain FP8."""
    if section.get("transform_config"):
        raise _refusal(f"{COMPRESSED} (rotated weights)")
    if (sparsity := (section.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"{COMPRESSED} ({sparsity})")
    groups = [group for group in (section.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        weights = group["weights"]
        number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        packing = group.get("format") or section.get("format")
        if number != "float8" or packing not in _WEIGHT_AND_SCALE:
            raise _refusal(f"{COMPRESSED} ({number}, {packing})")
        if not weights.get("symmetric", True) or weights.get("actorder") in ("group", "dynamic", True):
            raise _refusal(f"{COMPRESSED} (zero points or reordered groups)")
    return [group["weights"] for group in groups]


def _refusal(method: str) -> BadModel:
    return BadModel(
        f"this model is quantized with {shorten(method, 80)}, and only FP8 and MXFP4 can be read. Name its "
        "unquantized original; for QLoRA, also set spec.model.quantization."
    )
