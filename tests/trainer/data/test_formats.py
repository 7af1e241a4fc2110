"""Files as people save them, and broken ones."""

import csv
import datetime
import gzip
import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.readers.formats import FileReader
from steadytune_trainer.data.readers.values import MAX_DEPTH, MAX_ROW_CHARACTERS
from steadytune_trainer.data.rows.detection import names_to_look_for
from steadytune_trainer.data.rows.items import read_items
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from tests.tiny import build_tokenizer
from tests.trainer.data.reading import assistant, chat, read, read_file, show, user
from tests.trainer.data.templates import tool_template

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

PAIRS = [
    ("a, b; c\u2028\x85", "007"),
    ('"d"\n\ne', "NA"),
    ("[猫]", "1.50"),
    ("f\tg", "2024-01-02"),
    ("h", "null"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer("{{ tools | tojson if tools }}" + tool_template())


def table(rows=PAIRS, header=("question", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


def rows_of(path, **options):
    data = spec.Data.model_validate({"train": "t", **options})
    return list(FileReader(path, *Request.train(data), data, names_to_look_for(data.columns)))


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAVED = {
    "plain.jsonl": LINES,
    "WINDOWS.JSONL": windows(LINES),
    "blank-lines.ndjson": "\n \n" + LINES.replace("\n", "\n\t\n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "windows-array.json": windows("\n " + json.dumps(ROWS, indent=2, ensure_ascii=False)),
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "bare-number.jsonl": LINES.replace('"1.50"', "1.50"),
    "bare-number.json": json.dumps(ROWS).replace('"1.50"', "1.50"),
    "lines.jsonl.gz": LINES,
    "array.json.gz": json.dumps(ROWS),
    "plain.csv": table(),
    "plain.csv.gz": table(),
    "plain.tsv": table(delimiter="\t"),
    "windows.csv": windows(table()),
    "old-mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header-case.csv": table(header=("Question ", "ANSWER")),
    "reversed.csv": table([pair[::-1] for pair in PAIRS], ("answer", "question")),
    "title.csv": "Question, with its reply\n\n" + table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "empty-rows.csv": "\n" + table([PAIRS[0], (), ("", ""), (" ",), *PAIRS[1:], ("", "")]),
    "empty-column.csv": table([(*pair, "") for pair in PAIRS], ("question", "answer", "")),
    "pandas-index.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "question", "answer")),
    "joined.csv": windows(table(PAIRS[:2])) + windows(table(PAIRS[2:])),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, tokenizer, name):
    examples = read_file(saved(tmp_path, name, SAVED[name]), tokenizer)
    assert [show(example, tokenizer) for example in examples] == [
        f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n⟦{answer}<|end|>⟧\n"
        for question, answer in PAIRS
    ]


def test_any_cells_survive_a_table(tmp_path):
    cell = st.text(st.sampled_from('a ,;\t|"\n\\é0'), max_size=6)

    @settings(derandomize=True, max_examples=100, deadline=None, database=None)
    @given(st.lists(st.tuples(cell, cell), max_size=4), st.sampled_from(",;\t|"))
    def check(pairs, separator):
        rows = rows_of(saved(tmp_path, "t.csv", table(pairs, delimiter=separator)))
        assert [tuple(row.values()) for _, row in rows] == [pair for pair in pairs if "".join(pair).strip()]

    check()


def test_named_columns_find_the_header_and_the_title_is_reported(tmp_path, tokenizer):
    path, summaries = saved(tmp_path, "t.csv", "Tickets;2024\n" + table(header=("Ticket", "Team"))), []
    examples = read_file(
        path, tokenizer, columns={"prompt": "ticket", "completion": "team"}, summaries=summaries
    )
    assert examples == read(tmp_path, ROWS, tokenizer)
    assert summaries[0].describe().endswith("Note: 1 row above the header skipped.")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("t.csv", "What is the colour of the sky?,It is blue.\n", r"in spec\.data\.sources\.0\.columns\.$"),
        ("t.jsonl", '"spec.data.columns"\n', r'the row is "spec\.data\.columns"'),
    ],
)
def test_advice_in_a_mix_names_the_source_and_quotes_rows_as_they_are(tmp_path, name, content, advice):
    (tmp_path / name).write_text(content)
    data = spec.Data.model_validate({"sources": [{"path": name}]})
    with pytest.raises(BadInput, match=advice):
        list(read_items(find(tmp_path, data, *Request.train(data)), data, print))


def test_a_table_may_have_no_quoting(tmp_path):
    path = saved(tmp_path, "t.tsv", 'question\tanswer\n"Hi" she said\t"ok"\n')
    with pytest.raises(BadInput, match=r"row 2: a quote is misplaced.*quotedCells"):
        rows_of(path)
    assert rows_of(path, quotedCells=False) == [("row 2", {"question": '"Hi" she said', "answer": '"ok"'})]


def write_ipc(opener):
    def write(content, path):
        with opener(str(path), content.schema) as writer:
            writer.write_table(content, max_chunksize=1)

    return write


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", pq.write_table),
        ("t.arrow", write_ipc(pa.ipc.new_file)),
        ("t.arrow", write_ipc(pa.ipc.new_stream)),
    ],
)
def test_arrow_does_not_add_the_keys_of_one_row_to_another(tmp_path, tokenizer, name, write):
    def row(key):
        call = {"function": {"name": "f", "arguments": {key: 1}}}
        tool = {"function": {"name": "f", "parameters": {key: {"type": "integer"}}}}
        return chat(user("a"), assistant(None, tool_calls=[call]), tools=[tool])

    write(pa.Table.from_pylist([row("x"), row("y")]), tmp_path / name)
    assert read_file(tmp_path / name, tokenizer) == read(tmp_path, [row("x"), row("y")], tokenizer)


def test_typed_parquet_cells_are_text_only_if_they_have_one_spelling(tmp_path, tokenizer):
    path = tmp_path / "t.parquet"
    for value, text in [(7, "7"), (Decimal("1.50"), "1.50"), (datetime.date(2024, 1, 2), "2024-01-02")]:
        pq.write_table(pa.table({"question": ["a"], "answer": [value]}), path)
        assert read_file(path, tokenizer) == read(tmp_path, [{"question": "a", "answer": text}], tokenizer)
    pq.write_table(pa.table({"question": ["a"], "answer": [1.5]}), path)
    with pytest.raises(BadInput, match=r"row 1: the field answer is 1\.5, not text"):
        read_file(path, tokenizer)


@pytest.mark.parametrize(
    ("unit", "rows"),
    [
        ("line", [("line 2", "one"), ("line 3", "  two"), ("line 6", "three")]),
        ("paragraph", [("line 2", "one\n  two"), ("line 6", "three")]),
        ("file", [("line 1", "one\n  two\n\n\nthree")]),
    ],
)
def test_rows_of_a_text_file(tmp_path, unit, rows):
    path = saved(tmp_path, "t.txt", windows("\none \n  two\n \n\nthree\n\n"))
    assert rows_of(path, textRows=unit) == [(place, {"text": text}) for place, text in rows]


def nested(depth):
    return '{"text": "a", "meta": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"


GOOD = '{"text": "a"}'
BROKEN = [
    ("t.jsonl", f'{GOOD}\n\n{{"a": \n{{}}\n', ", line 3: not valid JSON at column 6"),
    ("t.json", f"\n[{GOOD},\n{GOOD}\n{GOOD}]", ", row 3: not valid JSON"),
    ("t.json", f"[{GOOD}, {GOOD}", ", row 3: not valid JSON"),
    ("t.json", json.dumps({"data": ROWS}, indent=1), ", row 1: the only field, data, is a list"),
    ("t.jsonl", f'{GOOD}\n{{"text": {"9" * 5000}}}', ", line 2: a number has too many digits"),
    ("t.jsonl", f'{GOOD}\n{{"a": "é"}}'.encode("cp1252"), ", line 2: .*Save the file as UTF-8"),
    ("t.json", f'[{GOOD},\n{{"a": "é"}}]'.encode("cp1252"), ", line 2: .*Save the file as UTF-8"),
    ("t.csv", "text\né\n".encode("cp1252"), ", line 2: .*Save the file as UTF-8"),
    ("t.csv", table().encode("utf-16"), ", line 1: .*Save the file as UTF-8"),
    ("t.txt", "ab".encode("utf-16-le"), ", line 1: .*Save the file as UTF-8"),
    ("t.csv", 'question,answer\n"a\nb",c\nd,e,f\n', r", row 3 \(line 4\): the row has 3 cells"),
    ("t.csv", "question,answer,\na,b,c,\n", ", row 2: the row has 4 cells"),
    ("t.csv", "question,answer\na\n", ", row 2: the row has 1 cell"),
    ("t.csv", 'question,answer\na,b\n"c,d\ne,f\n', ", row 3: a quote is misplaced or not closed"),
    ("t.csv", "question,answer,answer\na,b,c\n", ", row 1: the header has two columns named answer"),
    ("t.csv", "ticket,kind\nWhy?,question\n", r", row 2: the fields \(ticket, kind\)"),
    ("t.json", '[{"text": 0.00000001}]', ", row 1: the field text is 1e-08, not text"),
    ("t.json", r'[{"text": "a\ud83d b"}]', ", row 1: .*half of a character"),
    ("t.json", f"[{GOOD},]", ", row 2: not valid JSON"),
    ("t.csv", "question,answer\n", " has no rows"),
    ("t.csv", "", " has no rows"),
    ("t.parquet", LINES, " is damaged, or is not what its name says"),
    ("t.jsonl.GZ", LINES, " is damaged, or is not what its name says"),
    ("t.jsonl.GZ", gzip.compress(LINES.encode())[:-20], " is damaged"),
    ("t.json.GZ", gzip.compress(json.dumps(ROWS * 400).encode())[:-9], " is damaged"),
    ("t.jsonl", f"{nested(MAX_DEPTH)}\n{nested(MAX_DEPTH + 1)}", ", line 2: .*limit of 64 levels"),
    ("t.json", f"[{nested(MAX_DEPTH)}, {nested(MAX_DEPTH + 1)}]", ", row 2: .*limit of 64 levels"),
    ("t.jsonl", nested(100_000), ", line 1: .*limit of 64 levels"),
    ("t.json", "[" * 100_000, ", row 1: .*limit of 64 levels"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[each[0] for each in BROKEN])
def test_a_broken_file_is_reported_with_its_place(tmp_path, tokenizer, name, content, message):
    with pytest.raises(BadInput, match=rf"^spec\.data\.train: .*{name}{message}"):
        read_file(saved(tmp_path, name, content), tokenizer)


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("t.jsonl", '{"text": "', "a"),
        ("t.json", '[{"text": "', "a"),
        ("t.csv", 'text\n"', "\n"),
        ("t.txt", "", "\n"),
    ],
)
def test_a_row_that_is_too_large_is_refused_before_its_end(tmp_path, tokenizer, name, start, filling):
    content = start + ("a" * 1023 + filling) * (MAX_ROW_CHARACTERS // 1000)
    with pytest.raises(BadInput, match="above the limit of 16,777,216 characters"):
        read_file(
            saved(tmp_path, name, content.encode() + b"\n" * 2**17 + b"\xff"), tokenizer, textRows="file"
        )
