"""Real ranks restart from the tiers, and end with the bits of an undisturbed run."""

import shutil
import threading
from functools import partial
from pathlib import Path

import pytest

from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune_trainer.checkpoint.saving import transfers
from steadytune_trainer.model.base import weights
from steadytune_trainer.tiers import client, writer
from steadytune_trainer.tiers.messages import Kind
from steadytune_trainer.tiers.slots import Slots
from tests import tiny
from tests.runs import Folder, wait_for

SPEC = {
    "nodes": 2,
    "training": {"epochs": 3},
    "checkpoint": {"everySteps": 100, "memory": {"everySteps": 1}},
}
LORA = {"lora": {"rank": 3, "dropout": 0.1}}
NF4 = LORA | {"model": {"quantization": {}}}


def patient():
    """Each step waits for the replica of the one before, so that the tests know which there are."""
    transfers.BRIEF_SECONDS = 600


def no_base_files():
    def refuse(*_):
        raise AssertionError("the base model's weights were opened")

    weights.safe_open = refuse


def crash_after(job, step, copies=2, **changes):
    def kept():
        return [each.step for each in job.nodes.snapshots(copies)[:1]] == [step]

    return job.run({("forward", step + 1): "hang"}, patient, kill_when=kept, in_place=True, **changes)


def copy_on(job, node, kind):
    """The newest."""
    copies = [each for each in job.nodes[node].inventory().copies if each.kind is kind]
    return Path(max(copies, key=lambda each: each.note.shard.snapshot.order).path)


def starts(job):
    return job.details("start", "step", "source")


@pytest.fixture
def undisturbed(once, new_job):
    def run(name, *parts):
        def work(home):
            shutil.copytree(new_job(SPEC, *parts).run().path, home / "run")

        return Folder(once(f"tiers-{name}", work) / "run")

    return run


@pytest.fixture
def held_writes(monkeypatch):
    """No shard is written until this is set."""
    release, write = threading.Event(), writer.write_shard
    monkeypatch.setattr(writer, "write_shard", lambda *arguments: (release.wait(), write(*arguments))[1])
    yield release
    release.set()


@pytest.mark.parametrize(
    ("name", "parts"), [("full", []), ("lora", [LORA]), ("nf4", [NF4, {"training": {"sharding": "full"}}])]
)
def test_a_restart_in_place_reads_no_weights_and_a_new_node_reads_from_a_peer(
    new_job, undisturbed, name, parts
):
    job = crash_after(new_job(SPEC, *parts), 2)
    job.run({("forward", 3): "stop"}, no_base_files, in_place=True)
    crash_after(job, 5).nodes.lose(1)
    assert job.checkpoints() == []
    job.run()

    assert starts(job) == [(0, None), (2, "memory"), (3, "memory"), (5, "peer")]
    job.assert_same_result(undisturbed(name, *parts))


@pytest.mark.parametrize(
    "layout",
    [{"nodes": 1}, {"nodes": 3}, {"processesPerNode": 2, "training": {"tensorParallel": 2}}],
    ids=["fewer nodes", "more nodes", "tensor parallel"],
)
def test_a_snapshot_is_resharded_as_its_checkpoint_is(new_job, layout):
    from_memory, from_volume = crash_after(new_job(SPEC), 3), new_job(SPEC).run({("forward", 3): "stop"})
    from_memory.nodes.lose(1)

    from_memory.run(**layout).assert_same_result(from_volume.run(**layout))
    assert (starts(from_memory)[1], starts(from_volume)[1]) == ((3, "peer"), (3, "volume"))


def test_with_hybrid_sharding_replicas_are_made_without_the_network(new_job, undisturbed, monkeypatch):
    hybrid = {"training": {"sharding": "hybrid"}}
    monkeypatch.delattr(client.Peer, "fill")
    job = crash_after(new_job(SPEC, hybrid), 3)
    job.nodes.lose(0)
    job.run()

    assert starts(job) == [(0, None), (3, "peer")]
    job.assert_same_result(undisturbed("hybrid", hybrid))


def test_with_two_replicas_two_nodes_may_go(new_job):
    job = crash_after(new_job(SPEC, nodes=3, checkpoint={"memory": {"replicas": 2}}), 3, copies=3)
    for node in (0, 1):
        job.nodes.lose(node)

    assert starts(job.run()) == [(0, None), (3, "peer")]


def test_a_flipped_byte_falls_through_to_the_next_source(new_job, undisturbed):
    job = crash_after(new_job(SPEC, LORA), 2)
    tiny.flip_bit(copy_on(job, 1, Kind.OWN))
    tiny.flip_bit(copy_on(job, 0, Kind.BASE), 0)
    crash_after(job, 5)
    for node, kind in ((0, Kind.OWN), (1, Kind.REPLICA)):
        tiny.flip_bit(copy_on(job, node, kind))
    job.run()

    assert starts(job) == [(0, None), (2, "peer"), (4, "memory")]
    assert sorted(job.details("damaged", "step"), key=str) == [2, 5, 5, None]
    assert "Shard 1 of step 2 in the memory of node 1 is damaged" in str(job.events("damaged"))
    job.assert_same_result(undisturbed("lora", LORA))


def test_a_flipped_byte_never_reaches_a_checkpoint(new_job, undisturbed):
    job = crash_after(new_job(SPEC), 3)
    tiny.flip_bit(copy_on(job, 1, Kind.OWN))
    job.nodes.flush()
    job.nodes.close()

    assert job.details("damaged", "step") == job.steps_saved() == [3]
    assert starts(job.run())[1] == (3, "volume")
    job.assert_same_result(undisturbed("full"))


def test_a_node_and_its_holder_together_fall_back_to_the_volume(new_job):
    job = new_job(SPEC, nodes=3, checkpoint={"everySteps": 2})
    crash_after(job, 3)
    wait_for(job.checkpoints, "the save of step 2")
    for node in (1, 2):
        job.nodes.lose(node)

    assert starts(job.run()) == [(0, None), (2, "volume")]


def test_a_snapshot_brings_the_metrics_that_died_with_the_leader(new_job, undisturbed):
    job = crash_after(new_job(SPEC), 3)
    job.nodes.lose(0)
    for path in (job.path / "metrics.jsonl", job.path / "attempts/0001/metrics.jsonl"):
        path.write_text(path.read_text()[:30])
    job.run({("forward", 4): "stop"})
    (job.path / "attempts/0002/metrics.jsonl").write_text("")

    assert starts(job.run()) == [(0, None), (3, "peer"), (4, "volume")]
    job.assert_same_result(undisturbed("full"))


@pytest.mark.parametrize("lost", [None, 0, 1], ids=["a worker", "the leader's node", "another node"])
def test_a_save_outlives_a_fault_and_commits_in_the_next_attempt(new_job, undisturbed, held_writes, lost):
    job = crash_after(new_job(SPEC, checkpoint={"everySteps": 3}), 5)
    if lost is not None:
        job.nodes.lose(lost)
    assert job.checkpoints() == []
    resumed = partial(wait_for, lambda: len(starts(job)) == 2, "the restart")
    threading.Thread(target=lambda: (resumed(), held_writes.set())).start()
    job.run()

    assert job.details("commit", "attempt", "step") == [(1, 3), (2, 6)]
    assert starts(job)[1] == (5, "memory" if lost is None else "peer")
    job.assert_same_result(undisturbed("full"))


def test_a_step_that_must_be_saved_is_redone_if_its_snapshot_is_lost(new_job, held_writes):
    job = crash_after(new_job(SPEC, checkpoint={"keepEverySteps": 3}), 5)
    for node in (0, 1):
        for copy in job.nodes[node].inventory().copies:
            if copy.note.shard.snapshot.step == 3:
                job.nodes[node].slots.forget(copy.note.shard)
    job.nodes.lose(0)
    held_writes.set()
    job.run()

    assert starts(job)[1][0] < 3
    assert "step 3 must be saved" in job.events("warning")[-1]["message"]
    assert job.steps_saved() == [3, 6]


def test_a_node_that_was_cut_off_commits_nothing(new_job, monkeypatch):
    monkeypatch.setattr("steadytune_trainer.tiers.membership.ORDER_SECONDS", 0.1)
    job = crash_after(new_job(SPEC), 3)
    Claim(RunFolder(job.path), 2).take("job")
    job.nodes.flush()

    assert job.events("commit") == list(job.path.glob("checkpoints/step-*")) == []


def test_memory_that_runs_short_drops_a_tier_and_nothing_else(new_job, undisturbed, monkeypatch):
    longer = {"training": {"epochs": 6}}
    whole = undisturbed("longer", longer)
    create = Slots._create
    monkeypatch.setattr(
        Slots, "_create", lambda own, request: None if own._slots[3:] else create(own, request)
    )
    job = new_job(SPEC, longer).run(prepare=patient, in_place=True)

    for node in (0, 1):
        kept = {(each.kind, each.note.shard.snapshot.step) for each in job.nodes[node].inventory().copies}
        assert kept == {(Kind.OWN, step) for step in (10, 11, 12)}
    job.assert_same_result(whole)


def test_without_the_memory_tier_a_restart_reads_the_volume(new_job):
    job = new_job(SPEC, LORA, checkpoint={"everySteps": 2, "memory": {"enabled": False}})
    job.run({("forward", 4): "hang"}, kill_when=job.checkpoints, in_place=True)

    assert job.nodes[0].inventory().copies == []
    assert starts(job.run()) == [(0, None), (2, "volume")]
