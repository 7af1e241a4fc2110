"""What the tests that train share."""

import fcntl
import itertools
import os
import shutil

import pytest

from tests import faultfs, tiny
from tests.nvml import StandInDriver
from tests.runs import RECIPES, Run, merged, tiny_spec


def pytest_addoption(parser):
    parser.addoption(
        "--whole-matrix", action="store_true", help="try every architecture and script on every layout"
    )
    parser.addoption("--both-recipes", action="store_true", help="also kill a full run at random moments")
    parser.addoption("--rehearse", action="store_true", help="run the gpu tests on the CPU")
    parser.addoption("--same-bits", action="store_true", help="compare with earlier commits, bit for bit")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a thing in a folder once, for all of pytest's worker processes."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "once"
    shared.mkdir(exist_ok=True)

    def build(name, work):
        with (shared / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / f"{name}.done").exists():
                (shared / name).mkdir()
                work(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return build


@pytest.fixture(scope="session")
def base_spec(once):
    """With dropout in the model itself, so that every run depends on its seeds. It keeps no best step, so
    that the steps which it saves do not depend on its losses.
    """
    model = once("model", lambda folder: tiny.build_model(folder, attention_dropout=0.1))
    data = once("data", lambda folder: [tiny.write_data(folder / f"{n}.jsonl", n, seed=n) for n in (22, 7)])
    return tiny_spec(model, data / "22.jsonl", checkpoint={"keepBest": 0}) | {
        "data": {"train": f"{data}/22.jsonl", "eval": f"{data}/7.jsonl"}
    }


@pytest.fixture
def nvml(once, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return StandInDriver(once("nvml", StandInDriver.build), tmp_path / "nvml")


@pytest.fixture
def mount(tmp_path):
    if not faultfs.available():
        pytest.skip("needs fusermount3 and access to /dev/fuse")
    with faultfs.mounted(tmp_path / "fuse") as mount:
        yield mount


@pytest.fixture
def new_run(tmp_path, base_spec):
    runs, numbers = [], itertools.count()

    def make(recipe="lora", output=None, environment=None, mount=None, **changes):
        spec = merged(merged(base_spec, RECIPES[recipe]), changes)
        runs.append(Run(tmp_path / str(next(numbers)), spec, output, environment, mount))
        return runs[-1]

    yield make
    for run in runs:
        run.kill()
