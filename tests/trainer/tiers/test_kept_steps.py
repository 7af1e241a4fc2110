"""A step that must be kept reaches the volume, however long that fails."""

import errno
import json
from functools import partial

import pytest

from steadytune_trainer.runtime import memory
from steadytune_trainer.tiers import writer
from tests.runs import wait_for

EVERY_THIRD = {"keepEverySteps": 3, "everySteps": 100}
TWELVE_STEPS = {"training": {"epochs": 6}}


def retry_at_once():
    from steadytune_trainer.checkpoint.saving import checkpointer, policy

    policy.RETRY_SECONDS = checkpointer.RETRY_SECONDS = 0.01


def score_step_2_best():
    from steadytune_trainer.train.trainer import Trainer

    losses = iter([1.0, *[2.0] * 9])
    Trainer.evaluate = lambda *_: {"evalLoss": next(losses)}
    retry_at_once()


@pytest.fixture
def fail_writes(monkeypatch):
    """The agents run in this process. Their writes fail while `holds` does."""

    def install(holds):
        def write_shard(path, *arguments, write_shard=writer.write_shard):
            if holds():
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_shard(path, *arguments)

        monkeypatch.setattr(writer, "write_shard", write_shard)

    return install


def fewer_failures_than(count, run):
    return len(run.events("saveFailed")) < count


@pytest.mark.parametrize("tiers", ["snapshots", "one slot", "no slot"])
def test_the_best_step_outlasts_a_full_volume(new_job, fail_writes, monkeypatch, tiers):
    checkpoint = {
        "everySteps": 5,
        "keepLast": 1,
        "keepBest": None,
        "memory": {"enabled": tiers == "snapshots"},
    }
    run = new_job(TWELVE_STEPS, nodes=2, checkpoint=checkpoint, export={"select": "best"})
    fail_writes(partial(fewer_failures_than, 3, run))
    if tiers == "no slot":
        monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    run.run(prepare=score_step_2_best)

    assert run.details("saveFailed", "step") == [2, 2, 2]
    assert run.steps_saved() == [2, 12]
    assert json.loads((run.path / "model/steadytune.json").read_text())["step"] == 2


def test_with_evaluation_data_the_best_step_is_kept_by_default(new_job):
    run = new_job(TWELVE_STEPS, checkpoint={"everySteps": 5, "keepLast": 1, "keepBest": None})

    assert run.run(prepare=score_step_2_best).steps_saved() == [2, 12]


def test_training_waits_when_a_second_step_must_be_kept(new_job, fail_writes):
    run = new_job(TWELVE_STEPS, checkpoint=EVERY_THIRD)
    fail_writes(partial(fewer_failures_than, 12, run))
    run.run(prepare=retry_at_once)

    assert run.details("commit", "step") == [3, 6, 9, 12]


@pytest.mark.parametrize("then", ["stop", "kill"])
def test_it_is_written_after_a_stop_or_a_crash(new_job, fail_writes, then):
    run, full = new_job(TWELVE_STEPS, nodes=2, checkpoint=EVERY_THIRD | {"memory": {"everySteps": 1}}), [True]
    fail_writes(lambda: full)
    run.run({("optimizing", 5): then}, in_place=True)
    run.nodes.await_saves()
    assert run.steps_saved() == []
    full.clear()

    if then == "stop":
        run.nodes.flush()
        assert run.steps_saved() == [3, 5]
    else:
        assert run.run().steps_saved() == [3, 6, 9, 12]
        assert run.details("start", "source") == [None, "memory"]


def score_better_until_step_8():
    from steadytune_trainer.train.trainer import Trainer

    losses = iter([4.0, 3.0, 2.0, 1.0, 5.0, 5.0])
    Trainer.evaluate = lambda *_: {"evalLoss": next(losses)}


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_slow_volume_does_not_make_a_best_step_wait(new_job, fail_writes, nodes):
    checkpoint = {"everySteps": 100, "keepLast": 1, "keepBest": None, "memory": {"everySteps": 1}}
    run = new_job(TWELVE_STEPS, nodes=nodes, checkpoint=checkpoint)
    fail_writes(lambda: not wait_for(lambda: len(run.metrics()) >= 10, "training to go on"))
    run.run(prepare=score_better_until_step_8)

    assert run.details("commit", "step") == [2, 8, 12]
    assert run.steps_saved() == [8, 12]
