"""Reads the rows of one file, as a stream. Libraries do the parsing, and none of them guesses a type."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.text import printable, shorten
from steadytune_trainer.data.readers.tables import Table
from steadytune_trainer.data.readers.text_files import BadRow, PlacedRows, TextFile, json_rows, plain_rows
from steadytune_trainer.data.readers.values import bad_row, decoded, without_nulls
from steadytune_trainer.data.readers.workbooks import read_workbook
from steadytune_trainer.data.sources.request import COMPRESSIONS, Request, suffix_of, unreadable

_BATCH_ROWS = 64


class FileReader:
    def __init__(self, path: Path, request: Request, data: spec.Data, column_names: set[str]) -> None:
        """A table's header is known by some of the `column_names`."""
        self.path, self._request, self._data, self._column_names = path, request, data, column_names
        self._encoding = request.encoding or data.encoding or "utf-8"
        self.title_rows = 0

    def __iter__(self) -> PlacedRows:
        field, suffix = self._request.field, suffix_of(self.path)
        try:
            if suffix == ".xlsx":
                yield from self._table_rows(read_workbook(self.path, self._data, self._column_names))
            elif suffix in (".parquet", ".arrow"):
                yield from self._arrow_rows(suffix)
            else:
                yield from self._text_rows(suffix)
        except UnicodeError:
            raise BadInput(f"{field}: {self.path} {self._misread}") from None
        except BadRow as error:
            raise bad_row(field, self.path, error.place, error.problem) from None
        except MemoryError:
            raise
        except (OSError, EOFError, pa.ArrowException, ValueError, OverflowError) as error:
            if isinstance(error, OSError) and error.errno:
                raise unreadable(field, self.path, error) from None
            raise BadInput(
                f"{field}: {self.path} is damaged, or is not what its name says "
                f"({shorten(printable(str(error)), 200)}). Copy it again, or correct its name."
            ) from None

    @property
    def _misread(self) -> str:
        return (
            f"is not {self._encoding.upper()} text. Save the file as UTF-8, or name its encoding in "
            f"{self._request.option('encoding')}: Excel writes cp1252 for CSV in Western Europe and the "
            "Americas, and utf-16 for Unicode text."
        )

    def _open(self) -> IO[str]:
        is_utf8 = codecs.lookup(self._encoding).name == "utf-8"
        stream = pa.input_stream(self.path, compression=COMPRESSIONS.get(self.path.suffix.lower()))
        return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else self._encoding, "surrogateescape")

    def _text_rows(self, suffix: str | None) -> PlacedRows:
        with self._open() as beginning, self._open() as file:
            text = TextFile(beginning, file, self._misread)
            if suffix == ".txt":
                yield from plain_rows(text, self._data.text_rows)
            elif suffix in (".csv", ".tsv"):
                separator = "\t" if suffix == ".tsv" else ","
                yield from self._table_rows(Table.of_text(text, self._data, self._column_names, separator))
            else:
                yield from json_rows(text)

    def _table_rows(self, table: Table) -> PlacedRows:
        self.title_rows = table.title_rows
        return table.rows(self._request.option("columns"))

    def _arrow_rows(self, suffix: str | None) -> PlacedRows:
        with pa.OSFile(str(self.path)) as file:
            batches = (_parquet_batches if suffix == ".parquet" else _ipc_batches)(file)
            for number, row in enumerate(chain.from_iterable(map(_rows_of, batches)), 1):
                yield f"row {number}", row


def _rows_of(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    with_json = {each.name: each.type for each in batch.schema if "arrow.json" in str(each.type)}
    for start in range(0, batch.num_rows, _BATCH_ROWS):
        for stored in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
            row = {name: without_nulls(value) for name, value in stored.items()}
            yield row | {name: _with_json_read(row[name], kind) for name, kind in with_json.items()}


def _parquet_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, a whole row group is read at once.
    parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    yield from parquet.iter_batches(4 * _BATCH_ROWS, use_threads=False)


def _ipc_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    """Arrow's file form is its stream form, which `datasets` saves, behind eight bytes of its own."""
    if not file.read(8).startswith(b"ARROW1"):
        file.seek(0)
    yield from pa.ipc.open_stream(file)


def _with_json_read(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores as JSON text what has several types, such as a content that may be a list."""
    if isinstance(kind, pa.JsonType):
        return decoded(value)
    if isinstance(value, list) and kind.num_fields == 1:
        return [_with_json_read(item, kind.field(0).type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _with_json_read(item, kind.field(key).type) for key, item in value.items()}
    return value
