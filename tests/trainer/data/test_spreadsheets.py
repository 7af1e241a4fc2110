"""Files as Excel saves them, and compressed ones."""

import bz2
import datetime
import json

import openpyxl
import pyarrow as pa
import pytest

from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from tests.tiny import build_tokenizer
from tests.trainer.data.reading import read, read_file

ROWS = [{"prompt": "Café “ouvert”?", "completion": "Oui,\nà 7 €."}, {"prompt": "007", "completion": "1.5"}]
CSV = 'prompt,completion\r\nCafé “ouvert”?,"Oui,\nà 7 €."\r\n007,1.5\r\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("t.csv", CSV, "cp1252"),
        ("t.tsv", CSV.replace('?,"', '?\t"').replace("t,c", "t\tc").replace("7,1", "7\t1"), "utf-16"),
        ("t.jsonl", LINES, "utf-16"),
        ("t.json", json.dumps(ROWS, ensure_ascii=False), "cp1252"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, tokenizer, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))

    with pytest.raises(BadInput, match=rf"spec\.data\.encoding: .*{encoding}"):
        read_file(tmp_path / name, tokenizer)
    assert read_file(tmp_path / name, tokenizer, encoding=encoding) == read(tmp_path, ROWS, tokenizer)


def test_a_wrong_or_unknown_encoding_is_named(tmp_path, tokenizer):
    (tmp_path / "t.csv").write_text(CSV)
    with pytest.raises(BadInput, match="is not UTF-16 text"):
        read_file(tmp_path / "t.csv", tokenizer, encoding="utf-16")
    for name in ("ansi-1", "zip"):
        with pytest.raises(BadInput, match=r"data\.encoding.*no text encoding"):
            parse_spec({"model": {"name": "m"}, "data": {"train": "t", "encoding": name}})


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("bz2", bz2.compress), ("zst", lambda data: pa.compress(data, "zstd", asbytes=True))],
)
def test_compressed_files_are_read_whole_or_refused(tmp_path, tokenizer, suffix, compress):
    path, joined = (
        tmp_path / f"t.jsonl.{suffix}",
        b"".join(compress(line.encode()) for line in LINES.splitlines(True)),
    )
    path.write_bytes(joined)
    assert read_file(path, tokenizer) == read(tmp_path, ROWS, tokenizer)
    path.write_bytes(joined[:-9])
    with pytest.raises(BadInput, match="is damaged"):
        read_file(path, tokenizer)


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["Questions of May"])
    book.active.append([])
    book.active.append(["Prompt", "Completion", "When"])
    book.active.append([ROWS[0]["prompt"], "Oui,_x000D_\nà 7 €.", datetime.datetime(2001, 2, 3, 4, 5)])
    book.active.append(["007", 1.5])
    book.create_sheet("Empty")
    return book


def saved(book, folder):
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def test_a_workbook_gives_the_rows_of_its_table(tmp_path, tokenizer, book):
    book.create_sheet("Lists").append(["a"])
    with pytest.raises(BadInput, match=r"sheets Sheet, Lists: only one sheet"):
        read_file(saved(book, tmp_path), tokenizer)
    book["Lists"].sheet_state = "hidden"

    assert read_file(saved(book, tmp_path), tokenizer, summaries=(found := [])) == read(
        tmp_path, ROWS, tokenizer
    )
    assert found[0].title_rows == 1


@pytest.mark.parametrize(
    ("value", "shown_as", "message"),
    [
        (0.25, "0%", "0.25 shown as 0%"),
        ("=A5", "General", "a formula with no value"),
        ("#N/A", "General", "#N/A"),
    ],
)
def test_a_cell_whose_text_is_not_known_is_refused(tmp_path, tokenizer, book, value, shown_as, message):
    book.active["B5"].value, book.active["B5"].number_format = value, shown_as

    with pytest.raises(BadInput, match=f"row 5: the field Completion is .*{message}"):
        read_file(saved(book, tmp_path), tokenizer)


def test_a_file_that_is_no_workbook_is_named(tmp_path, tokenizer):
    (tmp_path / "t.xlsx").write_text(CSV)
    with pytest.raises(BadInput, match="is not what its name says"):
        read_file(tmp_path / "t.xlsx", tokenizer)
