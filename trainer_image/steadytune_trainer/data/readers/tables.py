"""The rows of a table under its header. Every cell of a CSV or TSV file stays the text that it is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple, Self

from steadytune import spec
from steadytune.text import counted
from steadytune_trainer.data.readers.text_files import BadRow, PlacedRows, TextFile
from steadytune_trainer.data.readers.values import MAX_ROW_CHARACTERS, TOO_LARGE, folded

HEADER_ROWS = 20
"""The header is looked for among this many first rows."""

_SEPARATORS = ",;\t|"
# A sentence, a number, or JSON.
_NO_NAME = re.compile(r"\s\S*[.?!]$|^(\S+\s+){5}|^-?[\d.]+$|^[\[{].*[\"']")

csv.field_size_limit(MAX_ROW_CHARACTERS)


Records = Iterator[tuple[str, list[Any]]]
"""Each row's place, and its cells."""


@dataclass
class Table:
    records: Records
    """From the header on."""
    wanted: set[str]
    title_rows: int
    separator: str | None = None
    """None in a workbook."""

    @classmethod
    def of_text(cls, text: TextFile, data: spec.Data, wanted: set[str], usual_separator: str) -> Self:
        above, dialect = _find_dialect(text.head, data, wanted, usual_separator)
        titles = islice(csv.reader(text, **dialect), above)
        title_rows = sum(any(map(str.strip, cells)) for cells in titles)
        return cls(_records(text, above, dialect), wanted, title_rows, dialect["delimiter"])

    def rows(self, columns_field: str) -> PlacedRows:
        place, cells = next(self.records, ("", []))
        header = [str(cell).strip() for cell in cells]
        if self.wanted.isdisjoint(map(folded, header)) and _looks_like_data(header):
            raise BadRow(place, self._lacks_header(len(header), columns_field))
        if name := next((name for name, times in Counter(header).items() if name and times > 1), None):
            raise BadRow(place, f"the header has two columns named {name:.60}. Rename or remove one of them.")
        width = max((number for number, name in enumerate(header, 1) if name), default=0)
        for place, cells in self.records:
            stripped = [str(cell).strip() for cell in cells]
            if not any(stripped) or stripped == header:  # Files that were joined repeat their header.
                continue
            if not self.separator:
                cells += [""] * (width - len(cells))
            # A cell under no name is what an unquoted separator pushes out of its row.
            if len(cells) < width or any(stripped[width:]):
                fix = "Name each column"
                if self.separator:
                    fix += f", and quote a cell that holds {self.separator!r} or a line break"
                found = counted(len(cells), "cell")
                raise BadRow(place, f"the row has {found}, but the header names {width}. {fix}.")
            named = enumerate(zip(header[:width], cells, strict=False), 1)
            yield place, {name or f"column {number}": cell for number, (name, cell) in named if name or cell}

    def _lacks_header(self, width: int, columns_field: str) -> str:
        names = (
            ["prompt", "completion", *(f"other{n}" for n in range(1, width - 1))] if width > 1 else ["text"]
        )
        if self.separator in ("\t", None):
            between = "with tabs between them" if self.separator else "each in its cell"
            line = f"`{'`, `'.join(names)}`, {between}"
        else:
            line = f"`{self.separator.join(names)}`"
        return (
            f"the header seems to be missing, as this row looks like data. Add a first line such as {line}. "
            f"If this row is the header, name its columns in {columns_field}."
        )


def _records(text: TextFile, above: int, dialect: dict[str, Any]) -> Records:
    """Rows are numbered as in a spreadsheet. Line breaks in cells make that differ from the line."""
    reader = csv.reader(text, strict=True, **dialect)
    for number in count(above + 1):
        line, start = text.line + 1, text.characters
        place = f"row {number}" if number == line else f"row {number} (line {line})"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if text.characters - start > MAX_ROW_CHARACTERS:
                raise BadRow(place, TOO_LARGE) from None
            raise BadRow(
                place,
                f"a quote is misplaced or not closed ({error}). Double each quote within a quoted cell; "
                "or, if this file quotes no cells, set spec.data.quotedCells to false.",
            ) from None
        if cells is None:
            return
        yield place, cells


def _looks_like_data(cells: list[str]) -> bool:
    """pandas numbers the columns that have no names."""
    return cells != list(map(str, range(len(cells)))) and any(map(_NO_NAME.search, cells))


class Header(NamedTuple):
    rank: tuple[int, int, int]
    above: int
    """The number of rows before it."""
    cells: list[str]


def find_header(rows: Iterable[list[str]], data: spec.Data, wanted: set[str]) -> Header:
    """The first row that names the most fields to be read."""
    best, widest = Header((-1, 0, 0), 0, []), 0
    for index, cells in enumerate(islice(rows, HEADER_ROWS)):
        names = [name for cell in cells if (name := folded(cell).strip('"'))]
        known = len(wanted.intersection(names))
        if known == 1 and 1 < len(names) <= widest and not data.columns:
            known = 0  # Under a row as wide, this is data that happens to hold such a word.
        if names and (rank := (known, -index, len(names))) > best.rank:
            best = Header(rank, index, cells)
        widest = max(widest, len(names))
    return best


def _find_dialect(
    head: str, data: spec.Data, wanted: set[str], usual_separator: str
) -> tuple[int, dict[str, Any]]:
    """The separator is the one that gives the best header.

    `csv.Sniffer` knows no fields, and a title above the header often leads it to the wrong separator.
    Returns the number of rows above the header, and the options for `csv.reader`.
    """
    quoting: Any = csv.QUOTE_MINIMAL if data.quoted_cells else csv.QUOTE_NONE
    headers = {
        each: find_header(csv.reader(io.StringIO(head), delimiter=each, quoting=quoting), data, wanted)
        for each in usual_separator + _SEPARATORS
    }
    separator, header = max(headers.items(), key=lambda each: each[1].rank)
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    return header.above, {"delimiter": separator, "quoting": quoting, "skipinitialspace": spaced}
