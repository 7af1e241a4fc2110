import json
import os
import subprocess
import sys

import pytest

from steadytune.errors import BadInput
from steadytune_trainer.data.sources import locate, read_rows

ROWS = [{"prompt": "a\u2028b\x85c", "completion": "é\r\n"}, {"prompt": "[d]", "completion": "猫"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("name", ["train.jsonl", "train.json", "TRAIN.JSONL"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\t\n".join(LINES) + "\n\n",
        json.dumps(ROWS),
        "\ufeff\r\n " + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    ],
    ids=["plain", "windows", "blank lines", "array", "windows array"],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [row for _, row in read_rows(locate(tmp_path, name, "field"), "field")] == ROWS


def test_rows_are_placed_by_line_or_by_position_in_the_array(tmp_path):
    path = tmp_path / "train.json"
    for text, places in [("{}\n\n{}", ["line 1", "line 3"]), ("\n[{},\n\n{}]", ["row 1", "row 2"])]:
        path.write_text(text)
        assert [place for place, _ in read_rows(path, "field")] == places


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n\n{"a": \n{}\n', "line 3: not valid JSON at column 6"),
        (b"\n[{},\n{}\n{}]", "line 4: not valid JSON"),
        (b'{\n"a": 1\n}', "line 1: .*one whole object per line"),
        ('{}\n{"a": "é"}'.encode("cp1252"), "line 2: .*Save the file as UTF-8"),
        ("{}".encode("utf-16"), "line 1: .*Save the file as UTF-8"),
    ],
)
def test_a_broken_file_is_reported_with_its_line(tmp_path, content, message):
    path = tmp_path / "train.jsonl"
    path.write_bytes(content)
    with pytest.raises(BadInput, match=rf"^spec\.data\.train: .*train\.jsonl, {message}"):
        list(read_rows(path, "spec.data.train"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/trian.jsonl", r"does not exist\. Did you mean train\.jsonl"),
        ("other/train.jsonl", "does not exist.*a relative one starts at"),
        ("data/train.jsonl/more.json", "does not exist"),
        ("data", "is a folder"),
        ("data/table.csv", r"not supported\. Convert it to a \.jsonl file"),
        ("data/*.jsonl", "globs and splits are not supported"),
        ("hf://owner/name", "hub data sets and URLs are not supported"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_fix(tmp_path, name, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").touch()
    (tmp_path / "data/table.csv").touch()
    with pytest.raises(BadInput, match=rf"^spec\.data\.eval: .*{message}"):
        locate(tmp_path, name, "spec.data.eval")


def test_an_absolute_path_ignores_the_root(tmp_path):
    path = tmp_path / "train[1].jsonl"
    path.touch()
    assert locate(tmp_path / "elsewhere", str(path), "field") == path


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file_is_refused(tmp_path):
    (tmp_path / "train.jsonl").touch(mode=0)
    with pytest.raises(BadInput, match=r"cannot read .*Permission denied"):
        locate(tmp_path, "train.jsonl", "field")


def test_paths_are_checked_without_heavy_imports():
    code = "import sys, steadytune_trainer.data.sources; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "pyarrow"} & set(modules)
