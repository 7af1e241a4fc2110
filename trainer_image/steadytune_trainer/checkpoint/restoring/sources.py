"""A shard to read from: a file, a slot of this node's agent, or a slot on another node."""

import json
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from steadytune_trainer.checkpoint.header import TYPE_NAMES
from steadytune_trainer.tiers.client import Peer
from steadytune_trainer.tiers.messages import Read, ShardId

_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
Place = tuple[list[int], list[int]]
"""A slice's offsets in the whole tensor, and its shape."""


def _places(header: dict[str, Any]) -> dict[str, Place]:
    offsets = json.loads(header["__metadata__"]["DCP_SHARDING_INFO"])
    return {name: (place["saved_offsets"], header[name]["shape"]) for name, place in offsets.items()}


class ShardFile:
    """It is only mapped, so a rank that takes a part of a tensor reads no more than that."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def places(self) -> dict[str, Place]:
        with self._path.open("rb") as file:
            return _places(json.loads(file.read(*struct.unpack("<Q", file.read(8)))))

    def read(self, names: list[str]) -> Iterator[torch.Tensor]:
        with safe_open(self._path, "pt") as file:
            yield from map(file.get_tensor, names)


class PeerShard:
    def __init__(self, peer: Peer, shard: ShardId) -> None:
        self._peer, self._shard = peer, shard

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """With the offset of the data."""
        (prefix,) = self._peer.read(Read(shard=self._shard, ranges=[(0, 8)]))
        (length,) = struct.unpack("<Q", prefix)
        (text,) = self._peer.read(Read(shard=self._shard, ranges=[(8, length)]))
        return 8 + length, json.loads(text)

    @cached_property
    def places(self) -> dict[str, Place]:
        return _places(self._header[1])

    def read(self, names: list[str]) -> Iterator[torch.Tensor]:
        data, header = self._header
        spans = (header[name]["data_offsets"] for name in names)
        request = Read(shard=self._shard, ranges=[(data + start, end - start) for start, end in spans])
        for name, buffer in zip(names, self._peer.read(request), strict=True):
            yield torch.frombuffer(buffer, dtype=_TYPES[header[name]["dtype"]]).view(header[name]["shape"])


ShardSource = ShardFile | PeerShard
