"""Today's code gets the same bits as an earlier commit, when both run on this machine.

It is the proof of a refactoring. It needs the git history, and runs only on request:

    make test ARGS='tests/compatibility --same-bits'
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.compatibility.formats import COMMITS, HERE, RUNS, check_out, spec_of
from tests.forked import Forked
from tests.runs import Folder, Run, merged

pytestmark = pytest.mark.skipif("not config.getoption('same_bits')", reason="needs --same-bits")

# These begin at step 0, with a stored job and changes to it. The others resume the stored run of their name.
FRESH = {
    "new-full": ("full", {}),
    "new-lora": ("lora", {}),
    "one-rank": ("full", {"nodes": 1}),
    "bf16": ("full", {"training": {"precision": "bf16", "weightDecay": 0.1}}),
    "fp16": ("lora", {"training": {"precision": "fp16"}}),
    "recomputed": ("lora", {"training": {"activationCheckpointing": True}}),
    "extra-modules": ("lora", {"lora": {"extraModules": ["norm"]}}),
    "nf4": ("lora", {"model": {"name": "even", "quantization": {"type": "nf4"}}}),
    "tensor-parallel": ("lora", {"model": {"name": "even"}, "training": {"tensorParallel": 2}}),
}
CASES = {folder: {each: (each, {}) for own, each in RUNS if own == folder} for folder in COMMITS}
CASES["format-1"] |= FRESH
CASES["release-2"] |= {"new-dpo": ("dpo", {})}
TRAIN_ALL = """
import json, sys
from pathlib import Path
from tests import tiny
from tests.forked import Forked

home = Path(sys.argv[1])
tiny.build_model(home / "even", hidden_size=64, intermediate_size=128, attention_dropout=0.1)
for case, spec in json.loads(sys.argv[2]).items():
    Forked(home / case, spec).run()
"""


def spec_for(stored, case):
    recipe, changes = CASES[stored.name][case]
    return merged(spec_of(stored, recipe), changes)


@pytest.fixture
def then(once, stored):
    """Where that commit has finished every case, on its own forked ranks."""

    def train(home):
        shutil.copytree(HERE / stored.name, home, dirs_exist_ok=True)
        variables = check_out(COMMITS[stored.name], home / "code")
        specs = json.dumps({case: spec_for(stored, case) for case in CASES[stored.name]})
        command = [sys.executable, "-c", TRAIN_ALL, home, specs]
        subprocess.run(command, cwd=home / "code", env=os.environ | variables, check=True)

    return once(f"trained-{stored.name}", train)


def assert_same_bits(run, other):
    def shards(folder):
        return {path.name: path.read_bytes() for path in folder.checkpoints()[-1].glob("*.safetensors")}

    for line, expected in zip(run.curve(), other.curve(), strict=True):
        assert {name: line.get(name) for name in expected} == expected
    assert run.export() == other.export()
    assert shards(run)
    assert shards(run) == shards(other)


@pytest.mark.parametrize(("folder", "case"), [(folder, case) for folder in CASES for case in CASES[folder]])
def test_on_forked_ranks(stored, then, case):
    (stored / "even").symlink_to(then / "even")

    run = Forked(stored / case, spec_for(stored, case)).run()

    assert_same_bits(run, Folder(then / case))


@pytest.mark.parametrize(("folder", "recipe"), RUNS)
def test_through_the_command_and_its_agents(stored, then, recipe):
    run = Run(stored, spec_of(stored, recipe), stored / recipe, {"OMP_NUM_THREADS": "1"})
    try:
        run.start().finish()
    finally:
        run.kill()

    assert run.details("start", "step") == [0, 9]
    assert_same_bits(run, Folder(then / recipe))
