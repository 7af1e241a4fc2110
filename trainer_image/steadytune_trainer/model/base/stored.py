"""Lists the tensors in a model's files. A quantized weight and its scales are listed as one plain tensor."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from steadytune_trainer.hub.errors import BadModel
from steadytune_trainer.hub.selection import CONFIG, INDEX, WEIGHTS
from steadytune_trainer.model.base import dequantizing, release_format
from steadytune_trainer.model.base.release_format import ReleaseFormat
from steadytune_trainer.model.base.source import model_files
from steadytune_trainer.model.base.tokenizer import unusable

_MXFP4_CODES, _MXFP4_SCALES = "_blocks", "_scales"
_SHARD = re.compile(r"\.shard_\d+")
_FOR_QUANTIZED_KERNELS = re.compile(
    r"(activation_scale|\.qscale_act|\.input_scale_ub|\.(input|output|q|k|v|kv|prob)_scale|_zero_point)$"
)


@dataclass(frozen=True)
class InFile:
    path: Path
    key: str
    shape: list[int]
    kind: str
    """Its type, as safetensors names it."""

    @property
    def holds_codes(self) -> bool:
        return self.kind.startswith("F8_") or self.kind in ("F4", "I8")

    def read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Maps it in the type that it is stored in, whatever `dtype` is, as that takes no memory."""
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
        return tensor

    def exported(self, dtype: torch.dtype, outline: bool = False) -> torch.Tensor:
        """Returns it as it is stored."""
        return self.read().to("meta") if outline else self.read()


@dataclass(frozen=True)
class Quantized:
    key: str
    shape: list[int]
    codes: InFile
    scales: InFile
    block: dequantizing.Block
    in_scales_type: bool = False
    """Whether its format rounds each value to the type of the scales."""

    def read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Dequantizes it, exactly unless the caller will round it to `dtype` anyway."""
        codes, scales = self.codes.read(), self.scales.read()
        dtype = scales.dtype if self.in_scales_type else dequantizing.result_type(scales.dtype, dtype)
        values = torch.empty(self.shape, dtype=dtype)
        if self.codes.key.endswith(_MXFP4_CODES):
            dequantizing.dequantize(codes.flatten(-2), scales, self.block, values.mT)
        else:
            dequantizing.dequantize(codes, scales, self.block, values)
        return values

    def exported(self, dtype: torch.dtype, outline: bool = False) -> torch.Tensor:
        """Returns its values in the export's type."""
        return torch.empty(self.shape, dtype=dtype, device="meta") if outline else self.read(dtype).to(dtype)


Stored = InFile | Quantized


def list_tensors(folder: Path, form: ReleaseFormat | None) -> list[Stored]:
    """The files decide which weights are quantized, as releases name the others in too many ways."""
    in_files: dict[str, InFile] = {}
    for each in _list_files(folder):
        in_files.setdefault(each.key, each)
    found: dict[str, Stored] = dict(in_files)
    for key, tensor in in_files.items():
        scales = next((in_files[name] for name in _scale_keys(tensor) if name in in_files), None)
        if form and scales:
            found[key] = _pair(tensor, scales, form)
            found.pop(scales.key, None)
        elif form and (tensor.kind.startswith("F8_E4") or tensor.kind in ("F8_E5M2", "F4")):
            raise _no_scales(key)
        elif scales and tensor.holds_codes:
            raise BadModel(
                f"{key} is quantized, but {CONFIG} has no {release_format.SECTION}. Use the configuration "
                "that belongs to these weights, or name the unquantized original."
            )
    return list(found.values())


def check_plain(tensor: Stored, weight: torch.Tensor) -> None:
    """Refuses whole numbers for a weight of floats: they are codes whose scales were not found."""
    if isinstance(tensor, InFile) and tensor.kind in ("I8", "U8") and weight.is_floating_point():
        raise _no_scales(tensor.key)


def serves_quantized_kernels(key: str) -> bool:
    """Tells whether this is a scale for activations or the cache, which a dequantized model does without."""
    return bool(_FOR_QUANTIZED_KERNELS.search(key))


def _scale_keys(tensor: InFile) -> list[str]:
    """Returns the names under which releases store the scales of this tensor."""
    key = tensor.key
    if key.endswith(_MXFP4_CODES):
        return [key.removesuffix(_MXFP4_CODES) + _MXFP4_SCALES]
    if not key.endswith("weight"):
        return [f"{key}_scale_inv"]
    layer = key.removesuffix("weight")
    keys = [f"{key}_scale_inv", f"{key}_scale", f"{layer}qscale_weight"]
    if tensor.holds_codes:
        keys.append(f"{layer}scale")  # Beside a plain weight, that is a weight of its own.
        keys.append(_SHARD.sub("", f"{key}_scale"))  # The parts of a large table share one scale.
    return keys


def _pair(codes: InFile, scales: InFile, form: ReleaseFormat) -> Quantized:
    if codes.key.endswith(_MXFP4_CODES):
        # These are (experts, outputs, blocks, bytes), and the model has (experts, inputs, outputs).
        if codes.kind == "U8" and len(codes.shape) == 4 and codes.shape[:-1] == scales.shape:
            experts, outputs, blocks, block_bytes = codes.shape
            shape = [experts, 2 * blocks * block_bytes, outputs]
            return Quantized(codes.key.removesuffix(_MXFP4_CODES), shape, codes, scales, (1, 2 * block_bytes))
    elif codes.kind.startswith(("F", "BF", "I8")):
        # Each byte of I8 holds two FP4 values. Of F4, the files give the shape of the values.
        shape = [*codes.shape[:-1], 2 * math.prod(codes.shape[-1:])] if codes.kind == "I8" else codes.shape
        if block := dequantizing.find_block(shape, scales.shape, form.blocks):
            # compressed-tensors multiplies in the scales' type, but transformers does experts itself.
            by_library = form.method == release_format.COMPRESSED and ".experts." not in codes.key
            rounded = by_library and scales.kind in ("BF16", "F16")
            return Quantized(codes.key, shape, codes, scales, block, in_scales_type=rounded)
    raise BadModel(
        f"{codes.key} is {codes.kind} of shape {codes.shape} with scales of shape {scales.shape}, which is "
        f"no known layout of {form.method}. Name the unquantized original."
    )


def _no_scales(key: str) -> BadModel:
    return BadModel(
        f"{key} is quantized, but its files have no scales for it under a known name. Name a whole release, "
        "or the unquantized original."
    )


def _list_files(folder: Path) -> list[InFile]:
    paths = [path for path in model_files(folder) if path.suffix == ".safetensors"]
    found = []
    try:
        if (whole := folder / WEIGHTS) in paths:
            paths = [whole]
        elif (folder / INDEX).exists():
            index = json.loads((folder / INDEX).read_bytes())
            paths = sorted({folder / name for name in index["weight_map"].values()})
        for path in paths:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(key)
                    found.append(InFile(path, key, tensor.get_shape(), tensor.get_dtype()))
    except (ValueError, KeyError, SafetensorError, FileNotFoundError) as error:
        raise unusable("weights", error) from None
    return found
