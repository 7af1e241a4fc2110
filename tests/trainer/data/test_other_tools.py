"""Files as other trainers and `datasets` write them."""

import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.errors import BadInput
from tests.tiny import build_tokenizer
from tests.trainer.data.reading import assistant, chat, read, read_file, user
from tests.trainer.data.templates import tool_template, trained


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer(tool_template())


def corrected(**flags):
    return chat(user("a"), assistant("cat", **flags), user("b"), assistant("dog"))


@pytest.mark.parametrize(
    "key", ["masked", "training", "trainable", "train", "loss_weight", "loss_mask", "loss_scale"]
)
@pytest.mark.parametrize("kind", [bool, int, float, json.dumps])
@pytest.mark.parametrize("value", [False, True])
def test_a_flag_masks_a_turn(tmp_path, tokenizer, key, kind, value):
    expected = ["cat<|end|>"] * (value != (key == "masked")) + ["dog<|end|>"]

    assert trained(tmp_path, corrected(**{key: kind(value)}), tokenizer) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (corrected(loss_weight=0.5), "message 2 has the loss_weight 0.5. Use 0"),
        (corrected(masked="no"), r"masked \"no\". Use 0 \(trained\) or 1"),
        (corrected(masked=True, train=True), "is trained by its train, but not by its masked"),
        (corrected(train_detail=[{"begin_offset": 0}]), "Only a whole message can be masked"),
        (chat(user("a"), assistant([{"type": "text", "text": "b", "train": False}])), "Only a whole message"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(tmp_path, tokenizer, row, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, [row], tokenizer)


def test_parts_may_hold_a_value(tmp_path, tokenizer):
    call = {"name": "f", "arguments": {"x": 1}}
    parts = [{"type": "text", "value": "Tin"}, {"type": "tool_call", "value": json.dumps(call)}]
    rows = [chat(user([{"type": "text", "content": "a"}]), assistant(parts))]
    rows.append(chat(user("a"), assistant("Tin", tool_calls=[call])))

    theirs, usual = read(tmp_path, rows, tokenizer)

    assert theirs == usual


@pytest.mark.parametrize("written_by", ["strings", "differing keys", "differing types"])
def test_arrow_files_may_hold_json(tmp_path, tokenizer, written_by):
    answer = [{"type": "text", "text": "Oak"}] if written_by == "differing types" else "Oak"
    rows = [chat(user("12"), assistant(answer, **{"weight": 1} if "keys" in written_by else {}))]
    path = tmp_path / "rows.parquet"
    if written_by == "strings":
        pq.write_table(pa.table({"messages": [list(map(json.dumps, rows[0]["messages"]))]}), path)
    else:
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path)
        assert "arrow.json" in str(pq.read_schema(path).types)

    assert read_file(path, tokenizer) == read(tmp_path, [chat(user("12"), assistant("Oak"))], tokenizer)


def summary_of(folder, rows, tokenizer, **options):
    read(folder, rows, tokenizer, summaries=(found := []), **options)
    return found[0]


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"prompt": "a", "completion": "Yes<|start|>"}, ["<|start|>"]),
        ({"prompt": "a<|end|>", "completion": "Yes"}, ["<|end|>"]),
        ({"text": "a<|end|>b"}, ["<|end|>"]),
        ({"prompt": "a", "completion": "Yes<|end|>"}, []),
        ({"text": "a<|end|>\n"}, []),
    ],
)
def test_special_tokens_in_the_text_are_counted(tmp_path, tokenizer, row, found):
    summary = summary_of(tmp_path, [row] * 2, tokenizer)

    assert (summary.special_token_rows, summary.special_tokens) == (2 * len(found), found)
    assert ("2 rows holds special tokens" in summary.describe()) == bool(found)


def test_an_answer_that_lies_deeper_is_located(tmp_path, tokenizer):
    row = {"id": "t", "name": "hues", "instruction": "Name it.", "instances": [{"input": "a", "output": "b"}]}

    with pytest.raises(BadInput, match=r"seems to be in instances\[0\]\.output") as error:
        read(tmp_path, [row], tokenizer)
    assert "columns:" not in str(error.value)


@pytest.mark.parametrize("columns", [None, {"prompt": "q", "completion": "a"}])
@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        (
            "a.tsv",
            "How many legs?\t8\nHow many days?\t14\n",
            "`prompt`, `completion`, with tabs between them",
        ),
        ("a.csv", "Name a tree.;Oak\n", "`prompt;completion`"),
    ],
)
def test_a_missing_header_is_named(tmp_path, tokenizer, name, text, line, columns):
    (tmp_path / name).write_text(text)

    with pytest.raises(BadInput, match=f"header seems to be missing.*{line}"):
        read_file(tmp_path / name, tokenizer, columns=columns)


NAMES = (
    "prompt completion instruction output input context system history messages chosen rejected text "
    "instructions response rejected_response preferred_output non_preferred_output images"
)
VALUES = ["a b", "a c", "", None, 1.5, ["x"], {"k": "v"}, [user("a"), assistant("b")], [assistant("c")]]
VALUES += [chat(user("a")), [user("a")], str([user("a"), assistant("b")])]
ODD_NAMES = ["choices", "question", "answer", "no", "", "a: b", "x" * 200, "\x85", "1e3"]
ROWS = st.dictionaries(st.sampled_from(NAMES.split() + ODD_NAMES), st.sampled_from(VALUES), max_size=5)


@pytest.mark.long
def test_every_line_that_is_offered_is_accepted(tmp_path, tokenizer):
    accepted = []

    @settings(derandomize=True, deadline=None, max_examples=1000, database=None)
    @given(ROWS, st.booleans())
    def check(row, pairs):
        message = ""
        try:
            read(tmp_path, [row], tokenizer, pairs=pairs)
        except BadInput as error:
            message = str(error)
        for line in re.findall("`(columns: .*?)`", message):
            columns = yaml.safe_load(line)["columns"]
            assert ("chosen" in columns) == pairs
            accepted.append(read(tmp_path, [row], tokenizer, pairs=pairs, columns=columns))

    check()
    assert len(accepted) > 50
