"""The rates of a snapshot, a replica and a restore, for one rank's share of Llama 8B trained in full.

The names, shapes and code are real, and the tensors are on the GPU if there is one. Nothing trains meanwhile.
"""

import mmap
import multiprocessing
import socket
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import torch

from benchmarks.harness import figures
from benchmarks.scale import scale
from steadytune.spec.jobfile import parse_spec
from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.checkpoint.restoring.load import SliceReader
from steadytune_trainer.checkpoint.restoring.sources import PeerShard, ShardFile
from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout, Snapshot
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.shard_file import hash_of
from tests.nodes import Nodes, free_all

# A CPU's share is smaller, as it is held four times in one machine's memory.
GPU_RANKS, CPU_RANKS = 8, 64
NAMES = {
    "allocate": "Allocating a slot, and pinning it for a GPU",
    "copy": "A snapshot's copy",
    "hash": "Checking and hashing it",
    "replica": "Sending a replica",
    "socket": "A plain socket copy",
    "verify": "Verifying a snapshot",
    "restore": "Restoring from memory",
    "fetch": "Restoring from a peer",
}
SPEC = {"model": {"name": "m"}, "data": {"train": "d"}}
BUDGET = m.Budget(slots=1, replica_slots=1)


def _nodes(home):
    (nodes := Nodes(print)).run(1, parse_spec(SPEC), home)
    nodes[0].begin(
        m.Begin(attempt=1, peers=[], ranks=1, replicas_of=[0], origin=None, writing=None, base=False)
    )
    return nodes


def _be_the_peer(home, pipe, size):
    """It holds the replicas, and takes the plain copies into memory that it has touched."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipe.send((_nodes(home).address(0), listener.getsockname()))
        memory = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        while True:
            with listener.accept()[0] as connection:
                done = 0
                while done < size:
                    done += connection.recv_into(memory[done:])


@contextmanager
def _peer(home, size):
    context = multiprocessing.get_context("fork")  # The child does not use CUDA.
    ours, theirs = context.Pipe()
    (process := context.Process(target=_be_the_peer, args=(home, theirs, size))).start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def measure(work):
    size, ranks = (work.brief and work.llama) or "8b", GPU_RANKS if work.on_gpu else CPU_RANKS
    device = torch.device("cuda", 0) if work.on_gpu else torch.device("cpu")
    slices = scale.slices(scale.tensors(size), 0, ranks)
    state = {name: torch.rand(shape, device=device) for name, shape, _ in slices}
    layout = ShardLayout(state, state.keys())
    results = {"model": size, "ranks": ranks, "bytes": layout.file_bytes, "seconds": {}}

    def timed(name, work):
        began, result = time.monotonic(), work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        results["seconds"].setdefault(name, []).append(time.monotonic() - began)
        return result

    def restore(name, source):
        expected = [float(each.sum()) for each in state.values()]
        targets = {key: (each.zero_(), [0] * each.ndim) for key, each in state.items()}
        timed(name, lambda: SliceReader([source]).fill(targets))
        assert [float(each.sum()) for each in state.values()] == expected, f"{name} gave other values"

    with _peer(work.home, layout.file_bytes) as (address, plain):
        node, snapshot = _nodes(work.home)[0], None
        for step in range(1, (1 if work.brief else work.rounds) + 2):
            shard = m.ShardId(snapshot=SnapshotId(attempt=1, step=step), rank=0)
            facts = {"shard": shard, "ranks": 1, "bytes": layout.file_bytes}
            slot = node.reserve(m.Reserve(attempt=1, kind=m.Kind.OWN, budget=BUDGET, **facts)).path
            if slot is None:
                raise SystemExit(
                    f"There is no host memory for a snapshot of {layout.file_bytes / 1e9:.0f} GB."
                )
            snapshot = snapshot or timed("allocate", lambda slot=slot: Snapshot(layout, device, slot))
            timed("copy", snapshot.take)
            xxh3 = timed("hash", lambda snapshot=snapshot: hash_of(snapshot.blocks()))
            node.seal(m.Sealed(note=m.Note(xxh3=xxh3, time=datetime.now(UTC), **facts)))
            sent = timed("replica", lambda shard=shard: node.replicate(shard, address, BUDGET))
            assert not sent.error, sent.error
            if step == 1:  # The peer has allocated its slot.
                del results["seconds"]["replica"]
                continue
            timed("socket", lambda snapshot=snapshot: _copy_plainly(snapshot, plain))
            assert timed("verify", lambda shard=shard: node.is_intact(shard))
            restore("restore", ShardFile(Path(slot)))
            restore("fetch", PeerShard(node.membership.peer(address), shard))
            work.publish(results)
        results["pinned"] = work.on_gpu and not snapshot.why_unpinned
        snapshot.release()
        free_all(node.slots)
    return results


def _copy_plainly(snapshot, address):
    with socket.create_connection(address) as connection:
        connection.sendall(snapshot._memory)
        connection.recv(1)


def report(results, on_gpu):
    size, seconds = results["bytes"] / 1e9, results["seconds"]
    rows = [
        [
            text,
            figures.show(seconds[name], " s"),
            figures.show([size / each for each in seconds[name]], " GB/s"),
        ]
        for name, text in NAMES.items()
    ]
    title = f"{size:.2f} GB, a rank of {results['model']} on {results['ranks']}"
    share = 100 * figures.median(seconds["socket"]) / figures.median(seconds["replica"])
    found = [figures.verdict("A replica's percent of the plain rate", share, 70)]
    if on_gpu:
        found += [figures.figure("State", title + ", pinned" * results.get("pinned", False))]
        found += [figures.figure(text, f"{took}, {rate}") for text, took, rate in rows]
    return figures.table([title, "Takes", "Rate"], rows), found
