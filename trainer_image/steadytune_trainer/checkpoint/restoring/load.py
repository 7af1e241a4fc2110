"""Reads slices or whole tensors from verified shards of any layout, from as few of them as it can.

torch's reader has every rank index every shard's header first, which takes ranks times tensors on each.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

from steadytune.store.checkpoints import Checkpoint
from steadytune_trainer.checkpoint.restoring.sources import Place, ShardFile, ShardSource
from steadytune_trainer.checkpoint.state import OPTIMIZER_PREFIX
from steadytune_trainer.runtime.grid import Grid

Slice = tuple[torch.Tensor, list[int]]
"""Where its values go, and its offsets in the whole tensor."""
T = TypeVar("T")


def likeliest_first(shards: list[T], rank: int, grid: Grid) -> list[T]:
    """The first has the step counts. Then come those written at about this rank's place in a copy."""
    here = (rank + 0.5) / (grid.shards * grid.tensor)

    def distance(index: int) -> float:
        apart = ((index + 0.5) / len(shards) * grid.replicas - here) % 1
        return min(apart, 1 - apart) if index else -1

    return [shards[index] for index in sorted(range(len(shards)), key=distance)]


class SliceReader:
    """Tries the shards in the order given, and reads each one's header once."""

    def __init__(self, shards: Iterable[ShardSource]) -> None:
        self._shards = list(shards)

    def fill(self, slices: Mapping[str, Slice], on_progress: Callable[[], None] = lambda: None) -> None:
        """No item is in two shards, so it stops once it has counted all of them."""
        missing = {name: target.numel() for name, (target, _) in slices.items() if target.numel()}
        for shard in self._shards:
            if not missing:
                break
            places = {name: place for name, place in shard.places.items() if name in missing}
            shared = {name: _overlap(slices[name], place) for name, place in places.items()}
            names = [name for name, part in shared.items() if all(part)]
            for name, theirs in zip(names, shard.read(names) if names else (), strict=True):
                _copy(theirs, places[name][0], slices[name], shared[name])
                missing[name] -= math.prod(map(len, shared[name]))
                on_progress()
            missing = {name: items for name, items in missing.items() if items}
        assert not missing, f"the shards do not cover {min(missing)}"


class WholeTensors:
    """A verified checkpoint's tensors, put together from their shards."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.manifest = checkpoint.read_manifest()
        self.weight_names = [name for name in self.manifest.tensors if not name.startswith(OPTIMIZER_PREFIX)]
        self._reader = SliceReader(ShardFile(checkpoint.path / shard.name) for shard in self.manifest.files)

    def outline(self, name: str, device: str = "meta") -> torch.Tensor:
        info = self.manifest.tensors[name]
        return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)

    def read(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {name: self.outline(name, "cpu") for name in names}
        self._reader.fill({name: (each, [0] * each.ndim) for name, each in tensors.items()})
        return tensors


def _copy(theirs: torch.Tensor, offsets: list[int], wanted: Slice, shared: list[range]) -> None:
    target, mine = wanted
    target[_within(shared, mine)].copy_(theirs[_within(shared, offsets)])


def _overlap(wanted: Slice, place: Place) -> list[range]:
    target, mine = wanted
    axes = zip(mine, target.shape, *place, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in axes]


def _within(part: list[range], offsets: list[int]) -> tuple[slice, ...]:
    return tuple(slice(each.start - at, each.stop - at) for each, at in zip(part, offsets, strict=True))
