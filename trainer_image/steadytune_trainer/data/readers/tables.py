"""The rows of a CSV or TSV file. Every cell stays the text that it is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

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


class Table:
    def __init__(self, text: TextFile, data: spec.Data, wanted: set[str], usual_separator: str) -> None:
        self._text, self._wanted = text, wanted
        self._above, self._dialect = _find_header(text.head, data, wanted, usual_separator)
        titles = islice(csv.reader(text, **self._dialect), self._above)
        self.title_rows = sum(any(map(str.strip, cells)) for cells in titles)

    def rows(self) -> PlacedRows:
        records = self._records()
        place, cells = next(records, ("", []))
        header = [cell.strip() for cell in cells]
        if self._wanted.isdisjoint(map(folded, header)) and _looks_like_data(header):
            raise BadRow(place, self._lacks_header(len(header)))
        if name := next((name for name, times in Counter(header).items() if name and times > 1), None):
            raise BadRow(place, f"the header has two columns named {name:.60}. Rename or remove one of them.")
        width = max((number for number, name in enumerate(header, 1) if name), default=0)
        for place, cells in records:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or stripped == header:  # Files that were joined repeat their header.
                continue
            # A cell under no name is what an unquoted separator pushes out of its row.
            if len(cells) < width or any(stripped[width:]):
                raise BadRow(
                    place,
                    f"the row has {counted(len(cells), 'cell')}, but the header names {width}. "
                    f"Name each column, and quote a cell that holds {self._dialect['delimiter']!r} "
                    "or a line break.",
                )
            named = enumerate(zip(header[:width], cells, strict=False), 1)
            yield place, {name or f"column {number}": cell for number, (name, cell) in named if name or cell}

    def _lacks_header(self, width: int) -> str:
        names = (
            ["prompt", "completion", *(f"other{n}" for n in range(1, width - 1))] if width > 1 else ["text"]
        )
        separator = self._dialect["delimiter"]
        line = (
            "`, `".join(names) + "`, with tabs between them"
            if separator == "\t"
            else f"{separator.join(names)}`"
        )
        return (
            f"the header seems to be missing, as this row looks like data. Add a first line such as `{line}. "
            "If this row is the header, name its columns in spec.data.columns."
        )

    def _records(self) -> Iterator[tuple[str, list[str]]]:
        """Rows are numbered as in a spreadsheet. Line breaks in cells make that differ from the line."""
        reader = csv.reader(self._text, strict=True, **self._dialect)
        for number in count(self._above + 1):
            line = self._text.line + 1
            place = f"row {number}" if number == line else f"row {number} (line {line})"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                problem = (
                    f"a quote is misplaced or not closed ({error}). Double each quote within a quoted cell; "
                    "or, if this file quotes no cells, set spec.data.quotedCells to false."
                )
                raise BadRow(place, TOO_LARGE if "limit" in str(error) else problem) from None
            if cells is None:
                return
            yield place, cells


def _looks_like_data(cells: list[str]) -> bool:
    """pandas numbers the columns that have no names."""
    return cells != list(map(str, range(len(cells)))) and any(map(_NO_NAME.search, cells))


def _find_header(
    head: str, data: spec.Data, wanted: set[str], usual_separator: str
) -> tuple[int, dict[str, Any]]:
    """The header is the first row that names the most fields to be read, and that settles the separator.

    `csv.Sniffer` knows no fields, and a title above the header often leads it to the wrong separator.
    Returns the number of rows above the header, and the options for `csv.reader`.
    """
    quoting: Any = csv.QUOTE_MINIMAL if data.quoted_cells else csv.QUOTE_NONE
    best, above, separator, header = (-1, 0, 0), 0, usual_separator, []
    for candidate in usual_separator + _SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=candidate, quoting=quoting)
        widest = 0
        for index, cells in enumerate(islice(reader, HEADER_ROWS)):
            names = [name for cell in cells if (name := folded(cell).strip('"'))]
            known = len(wanted.intersection(names))
            if known == 1 and 1 < len(names) <= widest and not data.columns:
                known = 0  # Under a row as wide, this is data that happens to hold such a word.
            if names and (rank := (known, -index, len(names))) > best:
                best, above, separator, header = rank, index, candidate, cells
            widest = max(widest, len(names))
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return above, {"delimiter": separator, "quoting": quoting, "skipinitialspace": spaced}
