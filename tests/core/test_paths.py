"""In a cluster, no path of the spec leaves the volume."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune import paths
from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from tests.runs import merged
from tests.spec_cases import MINIMAL

FIELDS = [
    "model.name",
    "model.chatTemplate",
    "data.train",
    "data.eval",
    "startFrom.run",
    "tracking.mlflow.uri",
]


def spec_with(field, value, **more):
    for key in reversed(field.split(".")):
        value = {key: value}
    return parse_spec(merged(MINIMAL, value | more))


def mounting(path, container="trainer"):
    return {"spec": {"containers": [{"name": container, "volumeMounts": [{"mountPath": str(path)}]}]}}


def build(home):
    for name in ("volume/data/a.jsonl", "volume/mixed/deep/b.jsonl", "volume-2/c.jsonl", "secret/key.jsonl"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("{}")
    links = {
        "alias": "data",
        "data/same.jsonl": "../mixed/deep/b.jsonl",
        "out": "../secret",
        "dangling": "../nothing",
        "mixed/deep/key.jsonl": home / "secret/key.jsonl",
    }
    for name, target in links.items():
        (home / "volume" / name).symlink_to(target)
    return home / "volume"


@pytest.fixture
def root(tmp_path):
    return build(tmp_path)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("name", ["../secret", "data/../../secret", "/etc/passwd", "{root}-2", "{root}/.."])
def test_a_name_that_leaves_is_refused_without_the_volume(root, field, name):
    for check in (paths.check_names, paths.check_links):
        with pytest.raises(BadInput, match=rf"^spec\.{field}: \S+ is outside the volume"):
            check(spec_with(field, name.format(root=root)), root)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(
    "name", ["out", "out/key.jsonl", "out/new", "out/../volume-2", "dangling", "mixed/deep"]
)
def test_a_link_that_leaves_is_refused(root, field, name):
    with pytest.raises(BadInput, match=rf"^spec\.{field}: \S+ leads to \S+, outside the volume"):
        paths.check_links(spec_with(field, name), root)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(
    "name", ["data", "alias", "mixed/../data", "{root}/data", "a..b", "org/name", "x" * 999]
)
def test_what_stays_is_taken(root, field, name):
    paths.check_links(spec_with(field, name.format(root=root)), root)


@pytest.mark.parametrize(
    "name", ["mixed", "mixed/**/*.jsonl", "*/key.jsonl", "o?t/*", "out/*", "**/../*/c.jsonl"]
)
def test_folders_and_globs_are_followed(root, name):
    with pytest.raises(BadInput, match="outside the volume"):
        paths.check_links(spec_with("data.train", name), root)


def test_a_glob_minds_only_the_links_that_it_reaches(root):
    paths.check_links(spec_with("data.train", "mixed/**/b*.jsonl"), root)


def test_a_link_to_a_tree_is_refused_before_it_is_searched(root):
    (root.parent / "secret/a").symlink_to(".")
    (root.parent / "secret/b").symlink_to(".")  # Two loops: a search would not end.
    (root / "data/all").symlink_to(root.parent / "secret")

    with pytest.raises(BadInput, match="data/all leads to"):
        paths.check_links(spec_with("data.train", "data/**/*.csv"), root)


@pytest.mark.parametrize(
    ("uri", "stays"),
    [
        ("http://mlflow:5000", True),
        ("databricks", True),
        ("file://{root}/store", True),
        ("sqlite:///{root}/store.db", True),
        ("file:///tmp/store", False),
        ("FILE:store", False),
        ("file://{root}/%2e%2e/secret", False),
        ("file://{root}/out", False),
        ("sqlite:///store.db", False),
        ("../a:b", False),
        ("file:a%00b", False),
    ],
)
def test_mlflow_addresses(root, uri, stays):
    spec = spec_with("tracking.mlflow.uri", uri.format(root=root))
    if stays:
        paths.check_links(spec, root)
    else:
        with pytest.raises(BadInput, match=r"^spec\.tracking\.mlflow\.uri"):
            paths.check_links(spec, root)


def test_a_volume_that_the_job_mounts_can_be_named_but_not_linked_to(root):
    other = root.parent / "secret"
    paths.check_links(spec_with("data.train", f"{other}/*.jsonl", podTemplate=mounting(other)), root)

    for name, template in [
        ("out/key.jsonl", mounting(other)),
        ("../secret/key.jsonl", mounting(other)),
        (f"{other}/../volume-2", mounting(other)),
        (f"{other}/key.jsonl", mounting(other, "sidecar")),
        (f"{other}/key.jsonl", {"spec": {"containers": [7, {"name": "trainer", "volumeMounts": 7}]}}),
    ]:
        with pytest.raises(BadInput, match="outside the volume"):
            paths.check_links(spec_with("data.train", name, podTemplate=template), root)


def test_the_run_folder(root):
    paths.check_run_folder(root / "alias/new/run", root)

    for name in ("out/new/run", "mixed/deep"):
        with pytest.raises(BadInput, match=r"^spec\.storage\.path: .* outside the volume"):
            paths.check_run_folder(root / name, root)


PARTS = ["..", ".", "*", "**", "*.jsonl", "data", "alias", "mixed", "deep", "out", "secret", "volume"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).map("/".join))
def test_no_data_that_passes_is_read_from_outside(name):
    with tempfile.TemporaryDirectory() as home:
        root, spec, files = build(Path(home)), spec_with("data.train", name), []
        with suppress(BadInput):
            paths.check_links(spec, root)
            files = find(root, spec.data, *Request.train(spec.data)).files

        assert all(file.resolve().is_relative_to(os.path.realpath(root)) for file in files)
