"""A source's rows in order, each with its shape, and the choice of those held out for evaluation."""

import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Self, TypeVar

import numpy as np
import xxhash

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.readers.formats import FileReader
from steadytune_trainer.data.readers.values import bad_row, brief, measure
from steadytune_trainer.data.rows.detection import choose_shape, names_to_look_for
from steadytune_trainer.data.rows.messages import Conversation
from steadytune_trainer.data.rows.pairs import Pair
from steadytune_trainer.data.rows.shapes import Content, Row, Shape
from steadytune_trainer.data.sources.request import Request, Source

OnProgress = Callable[[str], None]

_ROWS_BETWEEN_REPORTS = 20_000
_T = TypeVar("_T")


@dataclass(frozen=True)
class File:
    """What the rows of one file have in common."""

    request: Request
    path: str
    shape: Shape
    bare: bool
    """Whether its first row is just a prompt and a completion."""
    title_rows: int
    name: str
    """Its path from the folder that has all of the source's files."""


class Item(NamedTuple):
    file: File
    place: str
    row: Row
    size: int

    def blame(self, problem: BadInput) -> BadInput:
        return _bad_row(self.file.request, self.file.path, self.place, problem)


def _bad_row(request: Request, path: object, place: str, problem: BadInput) -> BadInput:
    """In a mix, advice on columns is for the source's own."""
    advice = str(problem).replace("spec.data.columns", request.option("columns"))
    return bad_row(request.field, path, place, advice)


def read_items(source: Source, data: spec.Data, on_progress: OnProgress) -> Iterator[Item]:
    """The rows that the split asks for, read as they are needed."""
    request = source.request
    field, columns = request.field, request.columns or data.columns

    def count(readers: list[FileReader]) -> int:
        rows = (row for reader in readers for row in reader)
        return sum(1 for _ in _reported(rows, f"Counting the rows of {field}", on_progress))

    first: File | None = None
    top = os.path.commonpath([path.absolute().parent for path in source.files])
    for part, paths in source.parts:
        readers = [FileReader(path, field, data, names_to_look_for(columns)) for path in paths]
        start, stop = part.bounds(partial(count, readers))
        current = file = None
        rows = ((reader, place, row) for reader in readers for place, row in reader)
        for reader, place, row in islice(rows, start, stop):
            try:
                size = measure(row)
                if not isinstance(row, dict):
                    raise BadInput(
                        f'the row is {brief(row)}. Write an object, such as {{"messages": [...]}}.'
                    )
                if file is None or reader is not current:
                    shape, current = choose_shape(row, columns, request.pairs), reader
                    shape = replace(shape, extra=tuple(data.extra_fields or ()))
                    name = os.path.relpath(reader.path, top)
                    file = File(request, str(reader.path), shape, shape.is_bare(row), reader.title_rows, name)
                    first = first or file
                    _check_shape(shape, first, data)
            except BadInput as error:
                raise _bad_row(request, reader.path, place, error) from None
            yield Item(file, place, row, size)


def _check_shape(shape: Shape, first: File, data: spec.Data) -> None:
    is_text = shape.kind == "plain text"
    if is_text != (first.shape.kind == "plain text"):
        raise BadInput(
            f"this is {shape.kind}, but {first.path} is {first.shape.kind}. "
            "Name only one kind of file, with a glob such as *.jsonl."
        )
    if data.response_marker and not is_text:
        raise BadInput(f"this is {shape.kind}, but spec.data.responseMarker is for plain text. Remove it.")


@dataclass(frozen=True)
class Holdout:
    """Holds out the rows whose text has the lowest hashes.

    So neither the order nor the format of the files matters, and copies of a row stay on one side.
    """

    seed: int
    highest: int

    @classmethod
    def choose(cls, source: Source, data: spec.Data, seed: int, on_progress: OnProgress) -> Self | None:
        if not data.eval_fraction:
            return None
        hashes = array("Q")
        for item in _reported(
            read_items(source, data, on_progress), "Choosing the rows to hold out", on_progress
        ):
            try:
                hashes.append(_hash(item.file.shape.read(item.row), seed))
            except BadInput as error:
                raise item.blame(error) from None
        if not hashes:
            return cls(seed, 0)
        ranked = np.frombuffer(hashes, np.uint64)
        ranked.sort()
        most = int(ranked.searchsorted(ranked[-1]))
        if not most:
            raise BadInput(
                f"spec.data.evalFraction: {source.label} has only one distinct row, so none can be held out. "
                "Add rows, or remove the field."
            )
        wanted = min(max(1, round(data.eval_fraction * len(ranked))), most)
        return cls(seed, int(ranked[wanted - 1]))

    def takes(self, content: Content) -> bool:
        return _hash(content, self.seed) <= self.highest


def _hash(content: Content, seed: int) -> int:
    content = content.prompt if isinstance(content, Pair) else content  # All pairs of a prompt stay together.
    texts: object = content
    if isinstance(content, Conversation):
        texts = [(m["content"], [c["function"] for c in m.get("tool_calls", ())]) for m in content.messages]
    return xxhash.xxh3_64_intdigest(json.dumps(texts, sort_keys=True, default=str).encode(), seed % 2**64)


def _reported(rows: Iterable[_T], activity: str, on_progress: OnProgress) -> Iterator[_T]:
    for number, row in enumerate(rows, 1):
        if number % _ROWS_BETWEEN_REPORTS == 0:
            on_progress(f"{activity}: {number:,} so far.")
        yield row
