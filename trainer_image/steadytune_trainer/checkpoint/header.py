"""The header of a safetensors file. With it made first, the data can be written as it comes.

The library's own writer wants every tensor at once, needs rename, and hides a full disk in its own error.
"""

import json
import math
import struct
from typing import NamedTuple

import torch

from steadytune_trainer.tiers.shard_file import PAGE_BYTES

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: list[int]


def header(entries: list[Entry], metadata: dict[str, str], alignment: int = 8) -> bytes:
    """For data in the order of `entries`, which then begins at a multiple of `alignment`."""
    table: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, dtype, shape in entries:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    text += b" " * (-(len(text) + 8) % alignment)
    return struct.pack("<Q", len(text)) + text


def shard_header(entries: list[Entry], offsets: dict[str, list[int]]) -> bytes:
    """Also tells torch's reader where in the whole tensor each slice lies."""
    places = json.dumps({name: {"saved_offsets": offset} for name, offset in offsets.items()})
    return header(entries, {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": places}, PAGE_BYTES)
