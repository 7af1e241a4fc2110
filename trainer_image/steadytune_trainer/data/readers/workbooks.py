"""The table in an Excel workbook."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steadytune import spec
from steadytune.text import printable
from steadytune_trainer.data.readers.tables import HEADER_ROWS, Records, Table, find_header
from steadytune_trainer.data.readers.text_files import BadRow


class Shown:
    """A cell whose text cannot be known. It is an error only in a column that is read."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __str__(self) -> str:
        return self._what


def read_workbook(path: Path, data: spec.Data, wanted: set[str]) -> Table:
    records = _records(path)
    first = list(islice(records, HEADER_ROWS))
    above = find_header((list(map(str, cells)) for _, cells in first), data, wanted).above
    title_rows = sum(bool(cells) for _, cells in first[:above])
    return Table(chain(first[above:], records), wanted, title_rows)


def _records(path: Path) -> Records:
    # A formula that no spreadsheet has computed has no value, and only the second reading shows that.
    with _sheet(path, data_only=True) as values, _sheet(path, data_only=False) as formulas:
        for number, rows in enumerate(zip(values, formulas, strict=True), 1):
            cells = list(map(_text_of, *rows))
            while cells and cells[-1] == "":
                cells.pop()
            yield f"row {number}", cells


@contextmanager
def _sheet(path: Path, *, data_only: bool) -> Iterator[Iterator[Any]]:
    import openpyxl  # Few jobs need it.

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            book = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
        with closing(book):
            visible = [each for each in book.worksheets if each.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # Some writers state too few rows.
            filled = [each for each in visible if any(any(row) for row in each.iter_rows(values_only=True))]
            if filled[1:]:
                names = printable(", ".join(each.title for each in filled), 200)
                raise BadRow(
                    f"sheets {names}", "only one sheet can be read. Hide the others, or save each as a file."
                )
            yield filled[0].iter_rows() if filled else iter(())
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(error) from None


def _text_of(cell: Any, formula: Any) -> object:
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None if formula.data_type == "f" and cell.data_type != "str":
            return Shown("a formula with no value")
        case None:
            return ""
        case error if cell.data_type == "e":
            return Shown(f"the error {error}")
        case str(text):
            return unescape(text).replace("\r\n", "\n")
        case bool(flag):
            return str(flag).upper()
        case int() | float() as number if cell.number_format in ("General", "@"):
            return f"{number:.15g}" if isinstance(number, float) else str(number)
        case int(number) if cell.number_format == "0":
            return str(number)
        case datetime.datetime() as day if cell.number_format.lower().replace("\\", "") == "yyyy-mm-dd":
            return day.date().isoformat()
        case value:
            return Shown(f"{value} shown as {cell.number_format}")
