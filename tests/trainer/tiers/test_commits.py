"""A save that goes wrong says so, and takes no other down with it."""

import threading
from datetime import UTC, datetime

import pytest
import xxhash

from steadytune.spec.jobfile import parse_spec
from steadytune.status.checkpoints import SaveTimings
from steadytune.status.snapshots import SnapshotId
from steadytune.store import checkpoints
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Manifest
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers import writer
from tests.nodes import Nodes
from tests.runs import PATIENCE_SECONDS, wait_for

SNAPSHOT = SnapshotId(attempt=1, step=1)


@pytest.fixture
def events():
    return []


@pytest.fixture
def nodes(tmp_path, events):
    """Two, of which the first holds the only shard."""
    nodes, now = Nodes(lambda event, _: events.append(event)), datetime.now(UTC)
    nodes.run(1, parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "nodes": 2}), tmp_path)
    Claim(RunFolder(tmp_path), 1).take("job")
    plan = {"attempt": 1, "ranks": 1, "replicas_of": [], "origin": None, "writing": None, "base": False}
    for index in (0, 1):
        nodes[index].begin(m.Begin(peers=[nodes.address(0), nodes.address(1)], **plan))
    facts = {"shard": m.ShardId(snapshot=SNAPSHOT, rank=0), "ranks": 1, "bytes": 10}
    nodes[0].reserve(m.Reserve(attempt=1, kind=m.Kind.OWN, **facts))
    empty = {"recipe": "", "ranks": 1, "threads": 1, "timings": SaveTimings(), "files": [], "tensors": {}}
    contents = m.Contents(manifest=Manifest(step=1, attempt=1, time=now, **empty)).model_dump_json()
    note = m.Note(xxh3=xxhash.xxh3_64_hexdigest(bytes(10)), time=now, **facts)
    nodes[0].seal(m.Sealed(note=note, contents=contents))
    yield nodes
    nodes.close()


def save(node, name):
    request = m.Save(save=name, snapshot=SNAPSHOT, ranks=1, taken=True)
    return wait_for(lambda: (state := node.save(request)).over and state, "the save to end")


@pytest.mark.parametrize(("module", "function"), [(checkpoints, "commit"), (writer, "write_shard")])
def test_a_bug_in_a_save_is_an_event_and_the_next_try_works(nodes, events, monkeypatch, module, function):
    with monkeypatch.context() as broken:
        broken.setattr(module, function, lambda *_: {}["planted"])
        assert "KeyError: 'planted'" in save(nodes[0], "first").error

    assert save(nodes[0], "second").checkpoint.step == 1
    assert [event.type for event in events] == ["saveFailed", "commit"]


def test_a_committer_that_fails_leaves_the_shards_to_one_that_is_publishing(nodes, tmp_path, monkeypatch):
    publishing, other_failed, commit = threading.Event(), threading.Event(), checkpoints.commit

    def first_waits_and_second_fails(*arguments):
        if publishing.is_set():
            raise OSError("planted")
        publishing.set()
        assert other_failed.wait(PATIENCE_SECONDS)
        commit(*arguments)

    monkeypatch.setattr(checkpoints, "commit", first_waits_and_second_fails)
    (first := threading.Thread(target=save, args=(nodes[0], "first"))).start()
    assert publishing.wait(PATIENCE_SECONDS)
    assert save(nodes[1], "second").error
    other_failed.set()
    first.join()

    (checkpoint,) = checkpoints.committed(RunFolder(tmp_path))
    assert checkpoint.verify(lambda: None).step == 1
