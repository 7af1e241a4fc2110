"""A text file that knows how far it has been read, and its rows as JSON or as plain text."""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import groupby
from typing import IO

import ijson

from steadytune_trainer.data.readers.values import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Number,
    parse_json,
)

PlacedRows = Iterator[tuple[str, object]]
"""Each row with its place, such as `line 3`."""

# The C backend is faster, but turns half of an escaped character into "?" without a word.
_IJSON = ijson.get_backend("python")
_BLOCK = 2**16
_JSON_FIX = "Write one whole object per line, or one array of them."


class BadRow(Exception):
    def __init__(self, place: str, problem: object) -> None:
        self.place, self.problem = place, problem


class TextFile:
    """`file` must keep bad bytes as surrogates, so that their line can be named."""

    def __init__(self, beginning: IO[str], file: IO[str], misread: str) -> None:
        """The file is open twice, as a compressed one cannot be rewound. `misread` is said of a bad byte."""
        self.file, self.head, self.misread = file, beginning.read(_BLOCK), f"this {misread}"
        self.line = self.characters = 0
        if "\0" in self.head[:4]:
            raise BadRow("line 1", self.misread)

    @property
    def place(self) -> str:
        return f"line {self.line}"

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(MAX_ROW_CHARACTERS + 1):
            self.line += 1
            self.characters += len(line)
            if len(line) > MAX_ROW_CHARACTERS:
                raise BadRow(self.place, TOO_LARGE)
            try:
                line.encode()
            except UnicodeEncodeError:
                raise BadRow(self.place, self.misread) from None
            yield line.lstrip("\ufeff")  # Files that were joined keep their byte order marks.


def plain_rows(text: TextFile, unit: str) -> PlacedRows:
    lines = map(str.rstrip, text)
    if unit == "line":
        yield from ((text.place, {"text": line}) for line in lines if line)
        return
    for _, group in groupby(lines, key=lambda line: unit == "file" or bool(line)):
        place, row = text.place, io.StringIO()
        for line in group:
            row.write(line + "\n")
            if row.tell() > MAX_ROW_CHARACTERS:
                raise BadRow(place, f"{TOO_LARGE} See spec.data.textRows.")
        if whole := row.getvalue().strip("\n"):
            yield place, {"text": whole}


def json_rows(text: TextFile) -> PlacedRows:
    """The content, not the name, tells an array from JSON Lines."""
    first_line = text.head.lstrip().partition("\n")[0].rstrip()
    return _streamed(text) if first_line.startswith("[") or first_line == "{" else _line_by_line(text)


def _line_by_line(text: TextFile) -> PlacedRows:
    for line in filter(None, map(str.rstrip, text)):
        try:
            yield text.place, parse_json(line)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            raise BadRow(
                text.place, f"not valid JSON at column {error.colno} ({cause}). {_JSON_FIX}"
            ) from None
        except ValueError:
            raise BadRow(text.place, "a number has too many digits. Write it as a string.") from None
        except RecursionError:
            raise BadRow(text.place, TOO_DEEP) from None


def _streamed(text: TextFile) -> PlacedRows:
    """An array of rows, or rows that span lines. Built from events, so that the limits hold meanwhile."""
    depth, in_array = 0, False
    builder, feed = ijson.ObjectBuilder(), _Feed(text)
    try:
        with closing(_IJSON.basic_parse(feed, multiple_values=True, buf_size=_BLOCK)) as events:
            for event, value in events:
                if depth == 0 and event == ("end_array" if in_array else "start_array"):
                    in_array = not in_array
                    continue
                builder.event(event, _number(value) if type(value) is Decimal else value)
                depth += (event in ("start_map", "start_array")) - (event in ("end_map", "end_array"))
                if depth > MAX_DEPTH:
                    raise BadRow(feed.place, TOO_DEEP)
                if depth == 0:
                    yield feed.place, builder.value
                    builder = ijson.ObjectBuilder()
                    feed.begin_row()
    except (ijson.JSONError, ValueError) as error:
        raise feed.refusal or BadRow(feed.place, f"not valid JSON ({error!s:.200}). {_JSON_FIX}") from None
    if feed.refusal:
        raise feed.refusal


def _number(value: Decimal) -> float:
    """With an exponent, there is no telling how it was written."""
    return float(value) if "E" in str(value) else Number.of(str(value))


class _Feed:
    """A text file as the bytes that ijson reads.

    At a fault it just ends, and keeps the reason: an exception would leave ijson's coroutines open.
    """

    def __init__(self, text: TextFile) -> None:
        self._file, self._misread = text.file, text.misread
        self._line, self._row, self._row_size = 1, 1, 0
        self.refusal: Exception | None = None

    @property
    def place(self) -> str:
        return f"row {self._row}"

    def begin_row(self) -> None:
        self._row, self._row_size = self._row + 1, 0

    def read(self, size: int) -> bytes:
        if self._row_size > MAX_ROW_CHARACTERS:
            fix = "If it holds the rows, save them as the file's outermost array."
            self.refusal = BadRow(self.place, f"{TOO_LARGE} {fix}")
            return b""
        try:
            text = self._file.read(size)
            block = text.encode()
        except UnicodeEncodeError as error:
            line = self._line + text.count("\n", 0, error.start)
            self.refusal = BadRow(f"line {line}", self._misread)
            return b""
        except (OSError, UnicodeError) as error:
            self.refusal = error
            return b""
        self._row_size += len(text)
        self._line += text.count("\n")
        return block
