"""The commit and retention protocol, stopped dead at every file operation."""

import errno
import itertools
import mmap
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.errors import BadInput
from steadytune.spec.saving import Checkpointing
from steadytune.status.checkpoints import SaveTimings
from steadytune.store import checkpoints, files, logs, retention
from steadytune.store.attempts import Claim, Superseded
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.hold import LAPSE_SECONDS, FolderBusy, hold
from steadytune.store.manifest import Damaged, Manifest
from steadytune_trainer.tiers.shard_file import write_shard
from tests.runs import wait_for

KEEP_ONE = Checkpointing(keepLast=1)


def claim_of(path, number):
    claim = Claim(RunFolder(path), number)
    claim.take("job")
    return claim


def write(claim, step):
    checkpoint = Checkpoint.of(claim.folder, claim.number, step)
    block = mmap.mmap(-1, 4096)
    block.write(f"step {step}".encode())
    shards = [
        write_shard(checkpoint.path / f"{n}.safetensors", [memoryview(block)[:100]], int) for n in (0, 1)
    ]
    facts = {"time": datetime(2026, 1, 1, tzinfo=UTC), "recipe": "r", "ranks": 2, "threads": 1, "tensors": {}}
    return checkpoint, Manifest(step=step, attempt=claim.number, timings=SaveTimings(), files=shards, **facts)


def save(claim, step):
    checkpoint, manifest = write(claim, step)
    checkpoints.commit(claim, checkpoint, manifest)
    retention.prune(claim, checkpoint, KEEP_ONE)
    return checkpoint


def die_at_operation(number, work):
    """Runs `work` in a child that is gone just before its nth call into the OS. Returns whether it was."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    calls = itertools.count()

    def watch(_frame, event, function):
        if event == "c_call":
            module = function.__module__ or type(function.__self__).__module__
            touches_files = module in ("posix", "io", "_io", "fcntl") and function.__name__ != "fspath"
            if touches_files and next(calls) == number:
                os._exit(9)

    try:
        sys.setprofile(watch)
        work()
        sys.setprofile(None)
    finally:
        os._exit(1 if sys.exception() else 0)


def refuse_rename(*_):
    raise OSError(errno.ENOSYS, "no rename")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_rename", [True, False])
def test_a_crash_at_any_file_operation_leaves_a_good_checkpoint(tmp_path, monkeypatch, has_rename):
    if not has_rename:
        monkeypatch.setattr(Path, "replace", refuse_rename)
    newest_steps = []
    for number in itertools.count():
        path = tmp_path / str(number)
        save(claim_of(path, 1), 10)
        died = die_at_operation(number, lambda: save(claim_of(path, 2), 20))  # noqa: B023

        latest = checkpoints.latest(RunFolder(path))
        newest_steps.append(Checkpoint.of(RunFolder(path), latest.attempt, latest.step).verify().step)
        for checkpoint in checkpoints.committed(RunFolder(path)) if has_rename else []:
            checkpoint.verify()
        last = save(claim_of(path, 3), 30)
        assert checkpoints.places(RunFolder(path)) == [last], "the next commit clears what the crash left"
        if not died:
            break

    assert len(newest_steps) > 80
    assert newest_steps == sorted(newest_steps)
    assert set(newest_steps) == {10, 20}


def test_all_is_synced_before_the_manifest_appears_and_that_before_the_old_one_goes(tmp_path, monkeypatch):
    claim = claim_of(tmp_path, 1)
    old, new = save(claim, 1), Checkpoint.of(claim.folder, 1, 2)
    synced, fsync = [], os.fsync

    def watch(descriptor):
        name = Path(f"/proc/self/fd/{descriptor}").readlink().name
        synced.append((name.removeprefix(".").split(".json")[0], new.is_committed(), old.is_committed()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    save(claim, 2)

    before = {name for name, committed, _ in synced if not committed}
    assert before >= {"0.safetensors", "1.safetensors", "manifest", new.path.name, "checkpoints"}
    assert (new.path.name, True, True) in synced


def test_a_superseded_attempt_neither_commits_nor_prunes(tmp_path):
    first = claim_of(tmp_path, 1)
    old = save(first, 1)
    checkpoint, manifest = write(first, 2)
    claim_of(tmp_path, 4)

    with pytest.raises(Superseded):
        checkpoints.commit(first, checkpoint, manifest)
    with pytest.raises(Superseded):
        retention.prune(first, checkpoint, KEEP_ONE)
    for number in (3, 4):
        with pytest.raises(Superseded):
            claim_of(tmp_path, number)
    assert checkpoints.committed(first.folder) == [old]


def test_every_changed_bit_of_a_manifest_is_noticed_or_changes_nothing(tmp_path):
    _, manifest = write(claim_of(tmp_path, 1), 1)
    sealed = manifest.seal()
    noticed = 0
    for place, bit in itertools.product(range(len(sealed)), range(8)):
        changed = bytearray(sealed)
        changed[place] ^= 1 << bit
        try:
            assert Manifest.unseal(bytes(changed), "it") == manifest
        except Damaged:
            noticed += 1
    assert noticed > 0.99 * 8 * len(sealed)


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    _, manifest = write(claim_of(tmp_path, 1), 1)

    with pytest.raises(BadInput, match="newer steadytune"):
        Manifest.unseal(manifest.model_copy(update={"format_version": 2}).seal(), "it")


PLACES = st.builds(Checkpoint, st.integers(1, 4), st.integers(1, 12), st.just(Path()))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sets(PLACES),
    st.sets(PLACES),
    PLACES,
    st.integers(1, 4),
    st.sampled_from([None, 5]),
    st.sampled_from([None, 1, 2]),
    st.lists(st.integers(1, 12), unique=True),
)
def test_retention(good, broken, newest, keep_last, keep_every, keep_best, ranking):
    good = good | {newest}
    policy = Checkpointing(keepLast=keep_last, keepEverySteps=keep_every, keepBest=keep_best)
    kept = (good | broken) - set(retention.surplus(good | broken, good, newest, policy, ranking))

    assert {each for each in good | broken if each.order >= newest.order} <= kept
    steps = sorted({each.step for each in good if each.order <= newest.order and each.step <= newest.step})
    wanted = {*steps[-keep_last:], *(step for step in steps if keep_every and step % keep_every == 0)}
    wanted |= set(sorted(set(steps) & set(ranking), key=ranking.index)[: keep_best or 0])
    further = {each for each in good if each.step > newest.step}
    assert further <= kept
    older = [each for each in kept - further if each.order <= newest.order]
    assert sorted(each.step for each in older) == sorted(wanted)
    assert set(older) <= good


def test_the_top_level_log_follows_the_newest_attempt(tmp_path):
    first = claim_of(tmp_path, 1)
    straggler = logs.Log.rebuild(first, first.folder.metrics, [])
    for step in (1, 2, 3):
        straggler.append({"step": step, "by": 1})
    straggler.sync()
    with (first.path / "metrics.jsonl").open("a") as torn:
        torn.write('{"step": 4, "b')

    second = claim_of(tmp_path, 2)
    log = logs.Log.rebuild(second, second.folder.metrics, logs.metrics_until(second, attempt=1, step=2))
    for each, by in ((straggler, 1), (log, 2)):
        each.append({"step": 3, "by": by})
        each.sync()
        each.close()

    expected = [{"step": 1, "by": 1}, {"step": 2, "by": 1}, {"step": 3, "by": 2}]
    assert logs.read_log(second.folder.metrics, logs.is_metrics).lines == expected
    assert logs.metrics_until(claim_of(tmp_path, 3), attempt=2, step=3) == expected


def test_a_folder_is_held_by_one_job_until_its_last_agent_lets_go(tmp_path):
    folder = RunFolder(tmp_path)
    first, second = hold(folder, "a", "path"), hold(folder, "a", "path")
    os.close(first)
    with pytest.raises(FolderBusy):
        hold(folder, "b", "path")
    os.close(second)

    os.close(hold(folder, "b", "path"))
    assert files.list_names(folder.holders) == [".b.alive", "b"]


def test_a_lock_that_outlives_its_machine_lapses(tmp_path):
    """As on NFSv3. A job of an earlier release gives no signs of life, so its lock is believed."""
    folder = RunFolder(tmp_path)
    dead, beat = hold(folder, "dead", "path"), folder.holders / ".dead.alive"
    beat.unlink()
    with pytest.raises(FolderBusy, match="remove holders/dead"):
        hold(folder, "new", "path")

    beat.touch()
    os.utime(beat, (0, time.time() - LAPSE_SECONDS - 5))
    os.close(hold(folder, "new", "path"))
    assert files.list_names(folder.holders) == [".new.alive", "new"]
    os.close(dead)


def test_a_job_does_not_wait_for_a_lock_on_its_own_file(tmp_path):
    (tmp_path / "holders").mkdir()
    with (tmp_path / "holders/a").open("w") as left_behind:
        assert files.try_lock(left_behind.fileno())
        os.close(hold(RunFolder(tmp_path), "a", "path"))


def test_a_live_holder_keeps_its_lock_from_lapsing(tmp_path, monkeypatch):
    monkeypatch.setattr("steadytune.store.hold.BEAT_SECONDS", 0.01)
    live, beat = hold(RunFolder(tmp_path), "live", "path"), tmp_path / "holders/.live.alive"
    os.utime(beat, (0, 0))

    wait_for(lambda: beat.stat().st_mtime, "a sign of life")
    with pytest.raises(FolderBusy):
        hold(RunFolder(tmp_path), "new", "path")
    os.close(live)
    beat.unlink()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 9), min_size=40, max_size=200), st.integers(2, 8))
def test_spread_checkpoints_cover_the_whole_run(intervals, count):
    policy, kept = Checkpointing(keepLast=2, keepSpread=count), set()
    for step in itertools.accumulate(intervals):
        kept.add(newest := checkpoints.Checkpoint(1, step, Path(str(step))))
        kept -= set(retention.surplus(kept, kept, newest, policy))

    steps = sorted(each.step for each in kept)
    assert len(steps) == count + 2
    assert max(b - a for a, b in itertools.pairwise([0, *steps])) <= 2 * steps[-1] / count + 9
