"""Nothing that scales with a slot's size holds up a report or a step."""

import os
import threading
from datetime import UTC, datetime
from functools import partial

import pytest

from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.checkpoint.saving import mapping, snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers import slots
from steadytune_trainer.tiers.plan import Tiers
from steadytune_trainer.train.loop import Loop
from tests.nodes import free_all
from tests.runs import PATIENCE_SECONDS, wait_for

BUDGET = m.Budget(slots=3)


def reserve(own, step, ranks=1, size=4096, kind=m.Kind.OWN):
    facts = {
        "shard": m.ShardId(snapshot=SnapshotId(attempt=1, step=step), rank=0),
        "ranks": ranks,
        "bytes": size,
    }
    if (reserved := own.reserve(m.Reserve(attempt=1, kind=kind, budget=BUDGET, **facts))).path:
        own.seal(m.Sealed(note=m.Note(xxh3="", time=datetime.now(UTC), **facts)))
    return reserved


def begin(own, ranks):
    own.begin(m.Begin(attempt=1, peers=[], ranks=ranks, replicas_of=[], origin=None, writing=None, base=True))


def test_reports_go_on_while_the_slots_of_an_earlier_size_are_freed(monkeypatch):
    begin(own := slots.Slots(), ranks=1)
    old = {reserve(own, step).slot for step in (1, 2, 3)}
    freeing, freed, close = threading.Event(), threading.Event(), os.close

    def close_slowly(descriptor):
        if "memfd:steadytune" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            freeing.set()
            assert freed.wait(PATIENCE_SECONDS)
        close(descriptor)

    monkeypatch.setattr(os, "close", close_slowly)
    begin(own, ranks=2)
    (new := threading.Thread(target=reserve, args=(own, 4, 2))).start()
    assert freeing.wait(PATIENCE_SECONDS)

    assert own.copies() == [], "the report needs no more than the lock"
    assert new.is_alive(), "a new slot waits for the memory of the old ones"
    freed.set()
    new.join()
    assert len(old) == 3
    assert [each.note.ranks for each in own.copies()] == [2]
    free_all(own)


def test_two_requests_that_wait_for_memory_do_not_both_take_the_last_slot():
    begin(own := slots.Slots(), ranks=1)
    for step in (1, 2):
        reserve(own, step)
    own._closing = 1  # As while an earlier layout's slot is being freed.
    waiting = [threading.Thread(target=reserve, args=(own, step)) for step in (3, 4)]
    for thread in waiting:
        thread.start()
    wait_for(lambda: len(own.changed._waiters) == 2, "both to wait")

    with own.changed:
        own._closing = 0
        own.changed.notify_all()
    for thread in waiting:
        thread.join()

    assert len(own.copies()) == BUDGET.slots
    free_all(own)


@pytest.mark.parametrize(("state", "base"), [(1000, 0), (1000, 2500), (37, 10_000)])
def test_the_agent_grants_all_that_the_plan_counts_on_and_no_more(monkeypatch, state, base):
    spare = next(n for n in range(10**5) if Tiers(3, base=True).within(n, state, base) == Tiers(3, base=True))

    def granted(available):
        monkeypatch.setattr(memory, "available_bytes", lambda: available)
        begin(own := slots.Slots(), ranks=1)
        found = [reserve(own, 0, size=base, kind=m.Kind.BASE)] if base else []
        found += [reserve(own, step, size=state) for step in (1, 2, 3)]
        free_all(own)
        return not any(each.short for each in found)

    assert granted(spare)
    assert not granted(spare - 2)


def map_late(until_step):
    """No slot is mapped before that step has been trained."""
    mapping.SMALL_BYTES, reached = 0, threading.Event()
    map_slot, train = snapshot._map, Loop._train

    def map_when_reached(*arguments):
        assert threading.current_thread().name.startswith("map")
        assert reached.wait(PATIENCE_SECONDS)
        return map_slot(*arguments)

    def train_and_tell(loop, step):
        if step > until_step:
            reached.set()
            wait_for(loop.checkpointer.transfers.has_mapped_slot, "a slot")
        return train(loop, step)

    snapshot._map, Loop._train = map_when_reached, train_and_tell


def test_training_goes_on_while_slots_are_mapped_and_then_has_its_snapshots(new_job):
    spec = {
        "nodes": 2,
        "training": {"epochs": 4},
        "checkpoint": {"everySteps": 100, "memory": {"everySteps": 1}},
    }
    whole, job = new_job(spec).run(), new_job(spec)

    job.run({("forward", 4): "kill"}, partial(map_late, 10), in_place=True)
    assert (len(job.metrics()) >= 2, job.nodes.snapshots()) == (True, [])

    def has_snapshot():
        return [each.step for each in job.nodes.snapshots()[:1]] == [4]

    job.run({("forward", 5): "hang"}, partial(map_late, 2), kill_when=has_snapshot, in_place=True)
    job.run(prepare=partial(map_late, 0))
    assert job.details("start", "step", "source") == [(0, None), (0, None), (4, "memory")]
    job.assert_same_result(whole)
