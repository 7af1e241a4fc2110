"""Reads slices or whole tensors from a verified checkpoint of any layout, from as few shards as it can.

torch's reader has every rank index every shard's header first, which takes ranks times tensors on each.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Manifest, Shard
from steadytune_trainer.checkpoint.state import OPTIMIZER_PREFIX, check_fit
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.runtime.slices import local, place_of

Place = tuple[list[int], list[int]]
Slice = tuple[torch.Tensor, list[int]]
"""Where its values go, and its offsets in the whole tensor."""


def likeliest_first(shards: list[Shard], rank: int, grid: Grid) -> list[Shard]:
    """The first has the step counts. Then come those written at about this rank's place in a copy."""
    here = (rank + 0.5) / (grid.shards * grid.tensor)

    def distance(index: int) -> float:
        apart = ((index + 0.5) / len(shards) * grid.replicas - here) % 1
        return min(apart, 1 - apart) if index else -1

    return [shards[index] for index in sorted(range(len(shards)), key=distance)]


class SliceReader:
    """Tries the shards in the order given, and reads each one's header once."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._offsets: dict[Path, dict[str, list[int]]] = {}

    def fill(self, slices: Mapping[str, Slice], on_progress: Callable[[], None] = lambda: None) -> None:
        """No item is in two shards, so it stops once it has counted all of them."""
        missing = {name: target.numel() for name, (target, _) in slices.items() if target.numel()}
        for path in self._paths:
            if missing.keys() & self._offsets.get(path, missing).keys():
                with safe_open(path, "pt") as file:
                    offsets = self._offsets[path] = self._offsets.get(path) or _offsets_in(file)
                    for name in [name for name in offsets if name in missing]:
                        missing[name] -= _copy(file, name, offsets[name], slices[name])
                        on_progress()
            if not (missing := {name: items for name, items in missing.items() if items}):
                return
        raise AssertionError(f"the shards do not cover {min(missing)}")


def load_slices(
    checkpoint: Checkpoint,
    manifest: Manifest,
    state: Mapping[str, torch.Tensor],
    grid: Grid,
    rank: int,
    on_progress: Callable[[], None],
) -> None:
    """This rank's part of `state`. Not collective."""
    check_fit(manifest, state)
    reader = SliceReader(
        checkpoint.path / shard.name for shard in likeliest_first(manifest.files, rank, grid)
    )
    reader.fill({name: (local(each), place_of(each)[0]) for name, each in state.items()}, on_progress)


class WholeTensors:
    """A verified checkpoint's tensors, put together from their shards."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.manifest = checkpoint.read_manifest()
        self.weight_names = [name for name in self.manifest.tensors if not name.startswith(OPTIMIZER_PREFIX)]
        self._reader = SliceReader(checkpoint.path / shard.name for shard in self.manifest.files)

    def outline(self, name: str, device: str = "meta") -> torch.Tensor:
        info = self.manifest.tensors[name]
        return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)

    def read(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {name: self.outline(name, "cpu") for name in names}
        self._reader.fill({name: (each, [0] * each.ndim) for name, each in tensors.items()})
        return tensors


def _offsets_in(file: safe_open) -> dict[str, list[int]]:
    places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
    return {name: place["saved_offsets"] for name, place in places.items()}


def _copy(file: safe_open, name: str, theirs: list[int], wanted: Slice) -> int:
    """Returns how many of the wanted items the file has."""
    target, mine = wanted
    shared = _overlap((mine, list(target.shape)), (theirs, file.get_slice(name).get_shape()))
    if items := math.prod(map(len, shared)):
        target[_within(shared, mine)].copy_(file.get_tensor(name)[_within(shared, theirs)])
    return items


def _overlap(one: Place, other: Place) -> list[range]:
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(*one, *other, strict=True)]


def _within(part: list[range], offsets: list[int]) -> tuple[slice, ...]:
    return tuple(slice(each.start - at, each.stop - at) for each, at in zip(part, offsets, strict=True))
