"""Files, folders, globs and splits."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from steadytune import spec
from steadytune.errors import BadInput
from steadytune_trainer.data.rows.items import read_items
from steadytune_trainer.data.sources.files import check_paths, find
from steadytune_trainer.data.sources.request import Request
from tests.trainer.data.reading import write_rows

FOLDER = ["b/part-2.jsonl", "b/part-1.jsonl", "latest.jsonl", "test-00000.jsonl", "valid/x.jsonl"]


@pytest.fixture
def root(tmp_path):
    """Each row's text is its file's name. The folder's own name must not count as a split's or a glob."""
    root = tmp_path / "test [1]"
    for name in [*FOLDER, ".hidden.jsonl", "state.json", "README.txt", "plot.png"]:
        write_rows(root / "data" / name, [{"text": name}])
    return root


def texts(root, request=Request.train, **fields):
    data = spec.Data.model_validate(fields)
    return [item.row["text"] for item in read_items(find(root, data, *request(data)), data, print)]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"train": "data", "split": "train"}, ["b/part-1.jsonl", "b/part-2.jsonl", "latest.jsonl"]),
        ({"train": "data/", "split": "test+train[1:2]"}, ["test-00000.jsonl", "b/part-2.jsonl"]),
        ({"train": "data/*"}, ["latest.jsonl", "test-00000.jsonl"]),
        ({"train": "data/**/part-?.jsonl"}, ["b/part-1.jsonl", "b/part-2.jsonl"]),
        ({"train": "data/test-00000.jsonl"}, ["test-00000.jsonl"]),
        (
            {"train": "data/b", "split": "train[:1]", "eval": "data/b", "evalSplit": "train"},
            ["b/part-1.jsonl"],
        ),
        ({"train": "data/b/*", "eval": "data/b/../b/part-1.jsonl"}, ["b/part-2.jsonl"]),
    ],
)
def test_which_files_are_trained_on(root, fields, names):
    assert texts(root, **fields) == names


def test_a_folder_serves_its_held_out_split_for_evaluation_and_lists_what_it_leaves(root):
    assert texts(root, Request.eval, train="data", eval="data") == ["valid/x.jsonl"]
    assert texts(root, Request.eval, train="data", eval="data", evalSplit="test") == ["test-00000.jsonl"]
    data = spec.Data(train="data")
    unused = find(root, data, *Request.train(data)).unused_files
    assert unused == ["README.txt", "plot.png", "state.json", "test-00000.jsonl", "valid/x.jsonl"]


@pytest.mark.parametrize(
    ("split", "numbers"),
    [
        ("train", range(22)),
        ("train[:25%]", range(6)),
        ("train[25%:]", range(6, 22)),
        ("train[-10%:]", range(20, 22)),
        ("train[:-10%]", range(20)),
        ("train[9:13]", range(9, 13)),
        ("train[-99:3]", range(3)),
        ("train[20:99] + train[:4.5%]", [20, 21, 0]),
    ],
)
def test_a_slice_counts_rows_across_files(tmp_path, split, numbers):
    write_rows(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(11)])
    (tmp_path / "b.csv").write_text("text\n\n" + "".join(f"{n}\n" for n in range(11, 22)))
    assert texts(tmp_path, train="*", split=split) == list(map(str, numbers))


@pytest.mark.parametrize(
    ("trained", "left_out", "is_plain"),
    [
        ("train.jsonl", "dev.jsonl", True),
        ("qa_train.csv", "qa_test.csv", True),
        ("train/sales.jsonl", "validation/support.jsonl", True),
        ("train-00000-of-00001-4ad3.jsonl", "test-00000-of-00001-9fe1.jsonl", True),
        ("sales.jsonl", "dev-support.jsonl", False),
        ("train.jsonl", "unit-test-tips.jsonl", False),
        ("ops/tickets.jsonl", "dev/tickets.jsonl", False),
    ],
)
def test_a_file_is_left_out_only_where_the_folder_is_plainly_in_splits(tmp_path, trained, left_out, is_plain):
    for name in (trained, left_out):
        write_rows(path := tmp_path / "data" / name, [{"text": name}])
        if path.suffix == ".csv":
            path.write_text(f"text\n{name}\n")
    if is_plain:
        assert texts(tmp_path, train="data") == [trained]
        return
    with pytest.raises(BadInput, match=f"{left_out} suggests the .* split") as error:
        texts(tmp_path, train="data")
    every, some = map(yaml.safe_load, re.findall("`(.*?)`", str(error.value)))
    assert texts(tmp_path, train="data", **every) == [trained, left_out]
    assert texts(tmp_path, train="data", **some) == [trained]


@pytest.mark.parametrize("name", ["more.jsonl.xz", "old.xls", "all.zip", "rows.parquet.gz"])
def test_a_data_file_that_cannot_be_read_is_not_passed_over(tmp_path, name):
    write_rows(tmp_path / "data/rows.jsonl", [{"text": "a"}])
    (tmp_path / "data/~$open.xlsx").touch()
    assert texts(tmp_path, train="data") == ["a"]
    (tmp_path / "data" / name).touch()
    with pytest.raises(BadInput, match=f"{name} in data seems to hold data.*with a glob"):
        texts(tmp_path, train="data")
    assert texts(tmp_path, train="data/*.jsonl") == ["a"]


def test_notes_in_a_folder_of_conversations_are_not_trained_on(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b", "text": ""}])
    (tmp_path / "notes.txt").write_text("To do\n")
    with pytest.raises(BadInput, match=r"notes\.txt, line 1: this is plain text, but .*a\.jsonl is prompt"):
        texts(tmp_path, train=".")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train": "data/latset.jsonl"}, r"train: .*does not exist\. Did you mean latest\.jsonl"),
        ({"eval": "other/train.jsonl"}, "eval: .*does not exist.*a relative one starts at"),
        ({"train": "data/latest.jsonl/more.json"}, "train: .*does not exist"),
        ({"train": "data/plot.png"}, r"train: .*not supported\. Save it as \.jsonl"),
        ({"train": "data/*.png"}, "train: .*has no data file"),
        ({"train": "data/*.csv"}, "train: .*matches no file"),
        ({"train": "data/latest.jsonl[:25%]"}, r"train: .*A slice goes in spec\.data\.split"),
        ({"train": "gs://bucket/name"}, "train: .*neither a path nor a hub data set"),
        ({"split": "tets"}, r"split: the source has no split tets\. Did you mean test"),
        ({"eval": "data/latest.jsonl", "evalSplit": "test"}, "evalSplit: .*Choose from: train"),
        ({"subset": "main"}, "subset: only hub data sets have subsets"),
        ({"train": "data/b", "eval": "data/b"}, r"train: every file .* is also in spec\.data\.eval"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_fix(root, fields, message):
    with pytest.raises(BadInput, match=rf"^spec\.data\.{message}"):
        check_paths(root, spec.Data.model_validate({"train": "data"} | fields))


def test_an_absolute_path_ignores_the_root(tmp_path):
    path = write_rows(tmp_path / "train[1].jsonl", [{"text": "a"}])
    assert texts(tmp_path / "elsewhere", train=str(path)) == ["a"]
    assert texts(tmp_path / "elsewhere", train=f"{tmp_path}/*.jsonl") == ["a"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
@pytest.mark.parametrize("name", ["train.jsonl", "."])
def test_an_unreadable_file_is_refused(tmp_path, name):
    (tmp_path / "train.jsonl").touch(mode=0)
    with pytest.raises(BadInput, match=r"cannot read .*train\.jsonl \(Permission denied"):
        check_paths(tmp_path, spec.Data(train=name))


def test_paths_are_checked_without_heavy_imports(root):
    code = (
        "import pathlib, sys; from steadytune.spec import Data;"
        "from steadytune_trainer.data.sources import files;"
        "files.check_paths(pathlib.Path(), Data(train='data', eval='hf://owner/name')); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert not {"torch", "transformers", "pyarrow", "datasets", "numpy"} & set(modules)
