"""Has an earlier commit write the run folders that `test_runs.py` opens.

    .venv/bin/python -m tests.compatibility.write_runs release-3 dpo mix

Name the commit in `formats.py` first. For each recipe this keeps the job, its run folder after a SIGTERM
in the middle of an epoch, and the curve and the exported weights with which the same commit finished it.
"""

import argparse
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from tests import tiny
from tests.compatibility.formats import COMMITS, HERE, REPOSITORY, check_out
from tests.runs import Run, merged, tiny_spec

STOP_STEP = 9
SPEC = merged(
    tiny_spec("model", "train.jsonl", checkpoint={"memory": None}),
    {"data": {"eval": "eval.jsonl"}, "evaluation": {"everySteps": 4}},
)
RECIPES = {
    "full": {},
    "lora": {"lora": {"rank": 3, "dropout": 0.1}},
    "dpo": {"lora": {"rank": 3}, "preference": {}, "data": {"train": "pairs.jsonl", "eval": "pairs.jsonl"}},
    "mix": {
        "lora": {"rank": 3},
        "model": {"addTokens": ["red cat", "<tool>"]},
        "data": {"train": None, "sources": [{"path": "train.jsonl", "repeat": 0.7}, {"path": "more.jsonl"}]},
    },
}


def write_inputs(folder):
    tiny.build_model(folder / "model", hidden_size=16, intermediate_size=23, attention_dropout=0.1)
    tiny.write_data(folder / "train.jsonl", 22, seed=22)
    tiny.write_data(folder / "eval.jsonl", 7, seed=7)
    tiny.write_data(folder / "more.jsonl", 7, seed=8)
    tiny.write_pairs(folder / "pairs.jsonl", 22)


def write_run(recipe, work, kept, variables):
    run = Run(work, merged(SPEC, RECIPES[recipe]), work / recipe, variables)
    try:
        gate = run.faults.add("gate", 0, STOP_STEP)
        run.start().reach(gate)
        run.process.terminate()
        run.finish(status=143)
        assert run.details("stop", "step") == [STOP_STEP]
        shutil.copytree(run.path, kept / recipe)
        run.start().finish()
    finally:
        run.kill()
        run.faults.clear()
    tiny.write_job(kept / f"{recipe}.yaml", run.spec)
    for path in (run.path / "metrics.jsonl", *run.path.glob("model/*.safetensors")):
        copy = kept / f"{recipe}-finished" / path.relative_to(run.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def check_neutral(folder):
    """The runs record the temporary folder that they were made in, and nothing else of this machine."""
    words = socket.gethostname(), Path.home(), REPOSITORY, sys.prefix, sys.base_prefix
    private = re.compile("|".join(rf"(?<!\w){re.escape(str(word))}(?!\w)" for word in words).encode())
    for path in filter(Path.is_file, folder.rglob("*")):
        for text in re.findall(rb"[ -~]{12,}", path.read_bytes()):  # Weights spell short words by chance.
            assert not private.search(text), f"{path} names this machine: {text}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", choices=COMMITS)
    parser.add_argument("recipes", choices=RECIPES, nargs="+")
    arguments = parser.parse_args()
    name = arguments.folder
    if (HERE / name).exists():
        sys.exit(f"{HERE / name} exists, and stored runs never change. Add a new commit to formats.py.")
    with tempfile.TemporaryDirectory(prefix="steadytune-", dir="/tmp") as home:
        code, work, kept = (Path(home, each) for each in ("code", "work", "kept"))
        variables = check_out(COMMITS[name], code)
        write_inputs(work)
        shutil.copytree(work, kept)
        for recipe in arguments.recipes:
            write_run(recipe, work, kept, variables)
        check_neutral(kept)
        shutil.copytree(kept, HERE / name)


if __name__ == "__main__":
    main()
