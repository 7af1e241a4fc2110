"""A write uses a slow volume fully, and leaves room for a restart's requests."""

import random
from datetime import UTC, datetime

import pytest
import xxhash

from steadytune.spec.jobfile import parse_spec
from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.shard_file import WriteSize
from steadytune_trainer.tiers.slots import BLOCK_BYTES
from tests.nodes import Nodes
from tests.runs import wait_for


@pytest.mark.parametrize("latency", [0.0001, 0.005, 0.2])
@pytest.mark.parametrize("rate", [1e6, 20e6, 1e9])
def test_writes_are_as_small_as_the_full_rate_allows(latency, rate):
    rng, size = random.Random(0), WriteSize()
    for _ in range(200):
        length = min(size.bytes, BLOCK_BYTES)
        size.took(length, latency + length / rate * rng.choice([1, 1, 1.05, 2]))

    busy = length / rate
    assert busy > 3 * latency or length == BLOCK_BYTES
    assert busy < max(0.6, 40 * latency)


@pytest.mark.parametrize("ending", ["begins", "fails"])
def test_a_write_stands_still_while_an_attempt_starts(tmp_path, ending, monkeypatch):
    monkeypatch.setattr("steadytune_trainer.tiers.membership.RIGHT_OF_WAY_SECONDS", 3600)
    nodes, snapshot = Nodes(print), SnapshotId(attempt=1, step=1)
    nodes.run(2, parse_spec({"model": {"name": "m"}, "data": {"train": "d"}}), tmp_path)
    facts = {"shard": m.ShardId(snapshot=snapshot, rank=0), "ranks": 1, "bytes": 10}
    nodes[0].reserve(m.Reserve(attempt=2, kind=m.Kind.OWN, **facts))
    nodes[0].seal(
        m.Sealed(note=m.Note(xxh3=xxhash.xxh3_64_hexdigest(bytes(10)), time=datetime.now(UTC), **facts))
    )

    def receipt():
        return nodes.peer(0).write(m.Write(save="save", snapshot=snapshot, shards=[0]))[0]

    assert (receipt().running, list(tmp_path.rglob("*.safetensors"))) == (True, [])
    if ending == "begins":
        plan = {"peers": [], "ranks": 1, "replicas_of": [], "base": False}
        nodes[0].begin(m.Begin(attempt=2, origin=snapshot, writing=snapshot, **plan))
    else:
        nodes.end_attempt()
    note = wait_for(lambda: receipt().note, "the write")
    assert note.bytes == next(tmp_path.rglob("*.safetensors")).stat().st_size
    nodes.close()
