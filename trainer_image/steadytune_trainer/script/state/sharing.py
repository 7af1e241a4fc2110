"""Which rank saves what. A script does not say what its ranks have in common, so the values must show it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import xxhash

from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.script.state.values import bytes_of

_WORD_BYTES, _COLUMNS = 8, 251


def checksum(tensor: torch.Tensor) -> str:
    """Of this rank's slice. It is folded on its own device first, so little has to leave a GPU."""
    data = bytes_of(local(tensor))
    data = data.clone() if data.storage_offset() % _WORD_BYTES else data
    whole_rows = len(data) - len(data) % (_WORD_BYTES * _COLUMNS)
    folded = data[:whole_rows].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(torch.cat([folded, data[whole_rows:]]).cpu().numpy().data)


class Form(NamedTuple):
    """Of a tensor on one rank."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    own_shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        offsets, own_shape = place_of(tensor)
        return cls(tensor.dtype, tuple(tensor.shape), tuple(offsets), tuple(own_shape))

    @property
    def items(self) -> int:
        return math.prod(self.own_shape)


def own_name(rank: int, name: str) -> str:
    """In a checkpoint, for a tensor that the ranks do not share."""
    return f"rank-{rank}/{name}"


@dataclass
class Sharing:
    outlines: dict[str, tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=dict)
    """Of every tensor in the checkpoint."""
    saved_by: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    twins: dict[tuple[int, ...], list[str]] = field(default_factory=lambda: defaultdict(list))
    """By a set of ranks, the tensors of which they all have the same slice."""


def share(tables: list[dict[str, tuple[Form, str]]]) -> Sharing:
    """`tables` has each rank's tensors, with their checksums.

    A tensor is saved once if its slices make one whole, and the ranks that have the same slice agree on it.
    """
    sharing, loads = Sharing(), [0] * len(tables)
    holders: dict[str, dict[tuple[Form, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, table in enumerate(tables):
        for name, piece in table.items():
            holders[name][piece].append(rank)

    def give(name: str, form: Form, shape: tuple[int, ...], ranks: list[int]) -> None:
        rank = min(ranks, key=loads.__getitem__)
        sharing.outlines[name] = form.dtype, shape
        sharing.saved_by[rank].add(name)
        loads[rank] += form.items * form.dtype.itemsize

    for name, pieces in holders.items():
        is_shared = _make_one_whole([form for form, _ in pieces])
        for (form, _), ranks in pieces.items():
            if not is_shared:
                for rank in ranks:
                    give(own_name(rank, name), form, form.own_shape, [rank])
            elif form.items:
                give(name, form, form.shape, ranks)
                if len(ranks) > 1:
                    sharing.twins[tuple(ranks)].append(name)
    return sharing


def _make_one_whole(forms: list[Form]) -> bool:
    filled = [form for form in forms if form.items]
    is_one_tensor = len({(form.dtype, form.shape) for form in forms}) == 1
    are_apart = len({form.offsets for form in filled}) == len(filled)
    return is_one_tensor and are_apart and sum(form.items for form in filled) == math.prod(forms[0].shape)
