"""Which examples a step has, and how they are shared out. Pure, so every rank computes the same."""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from steadytune.records import digest
from steadytune.spec import JobSpec
from steadytune.store.record import Rows

Indices = NDArray[np.int64]
MicroBatch = list[int]
CPU_TOKENS = 512
"""A CPU gains little from more tokens in a pass, unless each pass has to gather the weights."""


class Batches:
    """A step's examples follow from the seed, the step and the batch size, and from nothing else."""

    def __init__(self, examples: int, spec: JobSpec) -> None:
        self._count, self._spec = examples, spec
        self.steps_per_epoch = math.ceil(examples / spec.training.batch_size)
        self.total_steps = spec.training.max_steps or (spec.training.epochs or 1) * self.steps_per_epoch
        self._epoch: tuple[int, Indices] | None = None

    def examples(self, step: int) -> Indices:
        """`step` counts from 1."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._permutation(epoch)
        size = self._spec.training.batch_size
        return self._epoch[1][place * size : (place + 1) * size]

    def _permutation(self, epoch: int) -> Indices:
        if not self._spec.data.shuffle:
            return np.arange(self._count)
        # NumPy keeps a bit generator's raw stream the same across versions, but not what shuffle makes of it.
        keys = np.random.PCG64(int(digest([self._spec.training.seed, epoch]), 16)).random_raw(self._count)
        order = np.argsort(keys)
        # The stable sort is several times slower, and differs only if two keys are equal.
        return order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable")


def token_budget(spec: JobSpec, resident_on_cpu: bool) -> int:
    most = spec.training.micro_batch_tokens
    return min(most, CPU_TOKENS) if resident_on_cpu else most


def split(indices: Indices, lengths: Indices, ranks: int, budget: int, rows: Rows) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: equally many for all, empty if need be, or collectives would hang.

    A micro-batch stays within `budget` tokens, padding included, unless it is a single example.
    """
    length = {int(index): int(lengths[index]) for index in indices}
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(length, key=lambda each: -length[each]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + length[index], rank))
    packed = [_pack(share, length, 0 if rows == "single" else budget, rows == "padded") for share in shares]
    most = max(map(len, packed))
    return [batches + [[] for _ in range(most - len(batches))] for batches in packed]


def _pack(longest_first: list[int], length: dict[int, int], budget: int, padded: bool) -> list[MicroBatch]:
    batches: list[MicroBatch] = []
    used: list[int] = []
    for index in longest_first:
        for number, batch in enumerate(batches):
            needed = length[batch[0] if padded else index]
            if used[number] + needed <= budget:
                batch.append(index)
                used[number] += needed
                break
        else:
            batches.append([index])
            used.append(length[index])
    return batches
