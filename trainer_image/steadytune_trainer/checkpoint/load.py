"""Loads a rank's slices from a verified checkpoint of any layout, opening no more shards than it must.

torch's reader has every rank index every shard's header first, which takes ranks times tensors on each.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from steadytune.store.manifest import Shard
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.model.slices import local, place_of

Place = tuple[list[int], list[int]]


def likeliest_first(shards: list[Shard], rank: int, grid: Grid) -> list[Shard]:
    """The first has the step counts. Then come those written at about this rank's place in a copy."""
    here = (rank + 0.5) / (grid.shards * grid.tensor)

    def distance(index: int) -> float:
        apart = ((index + 0.5) / len(shards) * grid.replicas - here) % 1
        return min(apart, 1 - apart) if index else -1

    return [shards[index] for index in sorted(range(len(shards)), key=distance)]


def read_slices(
    tensors: Mapping[str, torch.Tensor], paths: Iterable[Path], on_progress: Callable[[], None]
) -> None:
    """Not collective."""
    fill({name: (local(each), place_of(each)[0]) for name, each in tensors.items()}, paths, on_progress)


def fill(
    slices: Mapping[str, tuple[torch.Tensor, list[int]]],
    paths: Iterable[Path],
    on_progress: Callable[[], None],
) -> None:
    """Each slice comes with its offsets in the whole tensor. No item is in two shards."""
    missing = {name: target.numel() for name, (target, _) in slices.items() if target.numel()}
    for path in paths:
        with safe_open(path, "pt") as file:
            places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
            for name in [name for name in places if name in missing]:
                (target, mine), theirs = slices[name], places[name]["saved_offsets"]
                shared = _overlap((mine, list(target.shape)), (theirs, file.get_slice(name).get_shape()))
                if items := math.prod(map(len, shared)):
                    target[_within(shared, mine)].copy_(file.get_tensor(name)[_within(shared, theirs)])
                    missing[name] -= items
                    on_progress()
        if not (missing := {name: items for name, items in missing.items() if items}):
            return
    raise AssertionError(f"the shards do not cover {min(missing)}")


def _overlap(one: Place, other: Place) -> list[range]:
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(*one, *other, strict=True)]


def _within(part: list[range], offsets: list[int]) -> tuple[slice, ...]:
    return tuple(slice(each.start - at, each.stop - at) for each, at in zip(part, offsets, strict=True))
