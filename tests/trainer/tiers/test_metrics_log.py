"""A restart goes on with `metrics.jsonl` without parsing its old lines."""

import shutil

import pytest

from steadytune.store import logs, salvage
from steadytune.store.folder import RunFolder
from tests.trainer.tiers.test_restores import patient

SPEC = {"nodes": 2, "training": {"epochs": 5}, "checkpoint": {"everySteps": 4, "memory": {"everySteps": 1}}}


def no_parsing():
    def refuse(*_):
        raise AssertionError("the old lines were parsed")

    salvage.metrics_until = refuse


def crash_after(job, step, prepare=None):
    def kept():
        newest = [each.step for each in job.nodes.snapshots(copies=2)[:1]]
        return newest == [step] and len(job.metrics()) == step and job.checkpoints()

    return job.run({("forward", step + 1): "hang"}, prepare, kill_when=kept, in_place=True)


@pytest.mark.parametrize(
    ("lost", "step", "source"), [([], 6, "memory"), ([0], 6, "peer"), ([0, 1], 4, "volume")]
)
def test_a_restart_parses_no_old_line(new_job, lost, step, source):
    job = crash_after(new_job(SPEC), 6, patient)
    before = job.metrics()
    for node in lost:
        job.nodes.lose(node)

    job.run(prepare=no_parsing)

    assert job.details("start", "step", "source")[1] == (step, source)
    assert job.metrics()[:step] == before[:step]
    assert [line["step"] for line in job.metrics()] == list(range(1, 11))
    assert job.details("stepsLost", "firstStep", "lastStep") == [(5, 6)] * (step == 4)


@pytest.mark.parametrize("harm", ["a changed byte", "no attempt's log", "the unsynced lines are gone"])
def test_a_restart_from_memory_mends_the_logs(new_job, harm):
    job = crash_after(new_job(SPEC), 6, patient)
    top, own, before = job.path / "metrics.jsonl", job.path / "attempts/0001/metrics.jsonl", job.metrics()
    if harm == "a changed byte":
        top.write_text(top.read_text().replace('"loss"', '"lose"', 1))
    elif harm == "no attempt's log":
        own.unlink()
    else:
        top.write_bytes(logs.encode(before[:4]))
        shutil.copy(top, own)

    job.run()

    assert job.metrics()[:6] == before
    files = logs.metrics_files(RunFolder(job.path), 2)
    assert {line["step"] for each in files for line in logs.read_log(each, logs.is_metrics).lines} == set(
        range(1, 11)
    )


def test_the_evaluation_at_the_start_outlives_the_leaders_node_before_any_save(new_job):
    job = new_job(SPEC | {"evaluation": {"atStart": True}})

    def kept():
        return [each.step for each in job.nodes.snapshots(copies=2)[:1]] == [2]

    job.run({("forward", 3): "hang"}, patient, kill_when=kept, in_place=True)
    job.nodes.lose(0)
    for log in job.path.rglob("metrics.jsonl"):  # The lines were still in that node's cache.
        log.write_text("")

    job.run()

    assert job.details("start", "step", "source")[1] == (2, "peer")
    assert [line["step"] for line in job.metrics()] == list(range(11))
