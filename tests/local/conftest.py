"""Fixtures of the tests that run whole jobs on this machine."""

import itertools

import pytest

from tests import tiny
from tests.runs import Folder, Run, merged, tiny_spec

RECIPES = {
    "full": {},
    "lora": {"lora": {"rank": 3, "dropout": 0.1}},
}


@pytest.fixture(scope="session")
def base_spec(once):
    """With dropout in the model itself, so that every run depends on its seeds."""
    model = once("model", lambda folder: tiny.build_model(folder, attention_dropout=0.1))
    data = once("data", lambda folder: [tiny.write_data(folder / f"{n}.jsonl", n, seed=n) for n in (22, 7)])
    return tiny_spec(model, data / "22.jsonl") | {
        "data": {"train": f"{data}/22.jsonl", "eval": f"{data}/7.jsonl"}
    }


@pytest.fixture(scope="session")
def undisturbed(once, base_spec):
    def folder(recipe="lora"):
        spec = merged(base_spec, RECIPES[recipe])
        return Folder(once(f"undisturbed-{recipe}", lambda home: Run(home, spec).start().finish()) / "run")

    return folder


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
