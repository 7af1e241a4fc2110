"""Tokenized examples on disk: one Arrow IPC file, written once and memory-mapped by every rank."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from steadytune_trainer.data.examples import Example

BATCH_TOKENS = 2**18
"""Tokens per record batch, which bounds the writer's memory."""

_SCHEMA = pa.schema(
    [
        ("length", pa.int64()),
        ("trained_count", pa.int64()),
        ("tokens", pa.large_list(pa.uint32())),
        ("trained", pa.large_list(pa.bool_())),
    ]
)


def write_tokens(examples: Iterable[Example], destination: Path) -> str:
    """Writes the examples durably, and returns a fingerprint of their tokens and masks.

    A failure leaves a partial file, so the file counts only once the caller has recorded it.
    """
    fingerprint = xxhash.xxh3_64()
    with destination.open("wb") as file:
        with pa.ipc.new_file(file, _SCHEMA) as writer:
            for batch in _batches(examples):
                for example in batch:
                    # The length keeps apart the same tokens split into other examples.
                    fingerprint.update(np.array([len(example.tokens), *example.tokens], "<u4").tobytes())
                    fingerprint.update(bytes(example.trained))
                columns = [
                    [len(example.tokens) for example in batch],
                    [sum(example.trained) for example in batch],
                    [example.tokens for example in batch],
                    [example.trained for example in batch],
                ]
                writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
        file.flush()
        os.fsync(file.fileno())
    return fingerprint.hexdigest()


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        size += len(example.tokens)
        if size >= BATCH_TOKENS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Tokens:
    """The examples of a file from `write_tokens`. An example's pages are read only when it is asked for."""

    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as source:
            reader = pa.ipc.open_file(source)
            self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = [0, *accumulate(batch.num_rows for batch in self._batches)]
        self.lengths = self._counts("length")
        self.trained_counts = self._counts("trained_count")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        batch, row = self._batches[number], index - self._starts[number]
        tokens, trained = (batch[name][row].values for name in ("tokens", "trained"))
        return Example(tokens.to_numpy().tolist(), trained.to_numpy(zero_copy_only=False).tolist())

    def _counts(self, name: str) -> NDArray[np.int64]:
        return np.concatenate([np.empty(0, np.int64), *(batch[name].to_numpy() for batch in self._batches)])
