"""Whatever is deleted or damaged in a run folder is repaired with an event, or refused by its name.

`tests/core/test_logs.py` harms each log in turn.
"""

import shutil

import pytest

from steadytune.errors import BadInput
from steadytune.protocol import AgentConfig
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.agent.volume import Volume
from tests import tiny
from tests.forked import Forked
from tests.runs import RECIPES, Folder, Run, merged, parse_lines

pytestmark = pytest.mark.long

ALONE = RECIPES["lora"] | {"nodes": 1, "training": {"epochs": None}, "checkpoint": {"keepLast": 2}}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
NEWEST = "checkpoints/step-00000008-attempt-0002"
REPAIRED_LOGS = "The logs under attempts/ are missing or damaged"
# By an entry and its harm: what is said of the repair. None: nothing is lost.
REPAIRS = {
    ("attempts", "delete"): REPAIRED_LOGS,
    ("attempts/0001", "delete"): REPAIRED_LOGS,
    ("attempts/0002", "delete"): REPAIRED_LOGS,
    ("attempts/0002/metrics.jsonl", "damage"): REPAIRED_LOGS,
    ("attempts/0001/claim.json", "delete"): None,
    ("attempts/0001/claim.json", "damage"): None,
    ("metrics.jsonl", "damage"): "metrics.jsonl is missing or damaged",
    ("events.jsonl", "delete"): "events.jsonl is missing or damaged",
    ("run.json", "delete"): "run.json is missing",
    ("tokens", "delete"): "tokens/train-0001.arrow is missing or damaged",
    ("tokens/train-0001.arrow", "damage"): "tokens/train-0001.arrow is missing or damaged",
    (NEWEST, "delete"): "step 8 is damaged",
    (f"{NEWEST}/manifest.json", "delete"): "step 8 is damaged",
    (f"{NEWEST}/manifest.json", "damage"): "step 8 is damaged",
    ("holders", "delete"): None,
}
REFUSALS = [
    *((entry, "damage") for entry in ("attempts", "attempts/0001", "attempts/0002", "run.json", "tokens")),
    *(("checkpoints", "damage"), ("checkpoints", "delete"), ("holders", "damage"), (NEWEST, "damage")),
]


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def damage(path):
    """One key of a log changes. A folder becomes a file."""
    if path.is_dir():
        delete(path)
        path.touch()
    elif path.suffix == ".jsonl":
        path.write_text(path.read_text().replace('"type"' if "events" in path.name else '"step"', '"x"', 1))
    else:
        tiny.flip_bit(path, path.stat().st_size // 2)


@pytest.fixture(scope="module")
def finished_twice(once, base_spec):
    """At step 4, and at step 8. The rate is constant, so that the run's length changes no step."""
    spec = merged(merged(base_spec, ALONE), {"training": {"schedule": "constant"}})

    def build(home):
        run = Run(home, spec, environment=ONE_THREAD)
        for steps in (4, 8):
            run.start(training={"maxSteps": steps}).finish()
        for path in run.path.glob("attempts/*/carried-*"):  # A commit may have come before a line was logged.
            path.unlink()
        Forked(home / "whole", spec).run(training={"maxSteps": 10})

    return once("finished-twice", build), spec


def resume(path, spec, steps, types=("warning", "damaged")):
    """The leader's agent prepares the folder, and then the workers train. Returns what they have mended."""
    spec = merged(spec, {"training": {"maxSteps": steps}})
    volume = Volume(
        AgentConfig(job_uid="j", token_hash="", index=0, workers=1, root="/", run_folder=str(path))
    )
    if (found := volume.inspect(True)).obstacle:
        raise BadInput(found.obstacle)
    volume.begin(found.last_attempt + 1, parse_spec(spec))
    before = len(parse_lines((path / "events.jsonl").read_text()))
    Forked(path, spec).run()
    later = parse_lines((path / "events.jsonl").read_text())[before:]
    return " ".join([*volume.repairs, *(each["message"] for each in later if each["type"] in types)])


def harmed_copy(home, tmp_path, entry, harm):
    run = Folder(shutil.copytree(home / "run", tmp_path / "run"))
    {"delete": delete, "damage": damage}[harm](run.path / entry)
    return run


@pytest.mark.parametrize(("entry", "harm"), REFUSALS)
def test_what_cannot_be_repaired_is_refused_by_its_name(finished_twice, tmp_path, entry, harm):
    home, spec = finished_twice
    run = harmed_copy(home, tmp_path, entry, harm)

    with pytest.raises(BadInput, match=entry):
        resume(run.path, spec, 10)
    assert entry.startswith("checkpoints") or len(run.checkpoints()) == 2


@pytest.mark.parametrize(("entry", "harm"), REPAIRS)
def test_all_else_is_repaired(finished_twice, tmp_path, entry, harm):
    home, spec = finished_twice
    run = harmed_copy(home, tmp_path, entry, harm)

    said = resume(run.path, spec, 10)

    assert REPAIRS[entry, harm] in said if REPAIRS[entry, harm] else not said
    assert [each["loss"] for each in run.metrics()] == [
        each["loss"] for each in Folder(home / "whole").metrics()
    ]
    assert run.details("finish", "step") == [4, 8, 10]
    assert run.checkpoints()[-1].name.startswith("step-00000010-")


@pytest.mark.parametrize("harm", [delete, damage])
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "steadytune.json", "tokenizer.json"])
def test_an_export_is_made_again(finished_twice, tmp_path, name, harm):
    home, spec = finished_twice
    run = Folder(shutil.copytree(home / "run", tmp_path / "run"))
    if harm is damage and name.endswith(".json"):
        (run.path / "model" / name).write_text("{")
    else:
        harm(run.path / "model" / name)

    assert "Exported step 8" in resume(run.path, spec, 8, ["export"])
    assert (run.path / "model" / name).read_bytes() == (home / "run/model" / name).read_bytes()


def test_a_run_goes_on_from_its_newest_step_after_attempts_was_deleted(finished_twice, new_run, tmp_path):
    home, spec = finished_twice
    shutil.copytree(home / "run", path := tmp_path / "tidied")
    delete(path / "attempts")

    run = new_run(output=path, **merged(spec, {"training": {"maxSteps": 12}}) | {"nodes": 1})
    run.start(training={"epochs": None}).finish()

    assert REPAIRED_LOGS in run.stderr
    assert not resume(path, spec, 14), "what was repaired stays so"
    assert run.details("start", "attempt", "step")[:3] == [(1, 0), (2, 4), (3, 8)]
    assert run.details("start", "step")[3] == 12
    assert [line["step"] for line in run.metrics()] == list(range(1, 15))
