"""Which examples of `spec.data.sources` an epoch has. Pure, so every rank computes the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadytune import spec
from steadytune.records import digest
from steadytune.status.data import DataSummary
from steadytune.text import counted

Indices = NDArray[np.int64]


def permutation(count: int, *seeds: object) -> Indices:
    # NumPy keeps a bit generator's raw stream the same across versions, but not what shuffle makes of it.
    keys = np.random.PCG64(int(digest(list(seeds)), 16)).random_raw(count)
    order = np.argsort(keys)
    # The stable sort is several times slower, and differs only if two keys are equal.
    return order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable")


def counts(data: spec.Data, sizes: Sequence[int]) -> list[int]:
    """How many examples each source gives to an epoch."""
    return [max(1, round(each.repeat * size)) for each, size in zip(data.sources or [], sizes, strict=True)]


def of_epoch(data: spec.Data, sizes: Sequence[int], seed: int, epoch: int) -> Indices:
    """Source by source. A fraction goes round one fixed order, so it takes all examples equally often."""
    parts, start = [], 0
    for place, (size, count) in enumerate(zip(sizes, counts(data, sizes), strict=True)):
        whole, rest = divmod(count, size)
        order = permutation(size, seed, "source", place) if data.shuffle and rest else np.arange(size)
        parts += [
            start + np.tile(np.arange(size), whole),
            start + order[(epoch * rest + np.arange(rest)) % size],
        ]
        start += size
    return np.concatenate(parts)


def shares(data: spec.Data, summaries: Sequence[DataSummary]) -> list[dict[str, Any]]:
    """For the plan. A fraction's tokens are an average over the epochs."""
    taken = counts(data, [each.examples for each in summaries])
    tokens = [each.trained_tokens * n / each.examples for each, n in zip(summaries, taken, strict=True)]
    return [
        {"name": name, "rows": each.rows, "examplesPerEpoch": count, "trainedTokenShare": own / sum(tokens)}
        for name, each, count, own in zip(data.source_names, summaries, taken, tokens, strict=True)
    ]


def describe(share: dict[str, Any]) -> str:
    return (
        f"{share['name']}: {counted(share['rows'], 'row')}, {counted(share['examplesPerEpoch'], 'example')} "
        f"an epoch, {share['trainedTokenShare']:.1%} of the trained tokens"
    )
