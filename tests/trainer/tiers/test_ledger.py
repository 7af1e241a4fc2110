"""The ledger steers real slots through random orders of events. A fault may come after any one of them."""

import random
from datetime import UTC, datetime

import pytest

from steadytune.status.snapshots import covered
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.ledger import Ledger, RankFlags
from steadytune_trainer.tiers.plan import Tiers
from steadytune_trainer.tiers.slots import Slots
from tests.nodes import free_all

NODES = 3
NOW = datetime(2026, 1, 1, tzinfo=UTC)
RUNGS = [(2, 0), (3, 0), (3, 2), (4, 2), (4, 3), (5, 3)]


class Cluster:
    """One rank on each node, whose replicas are on the next."""

    def __init__(self, rng, slots, replica_slots):
        self.rng, self.tiers = rng, Tiers(slots, replica_slots, int(replica_slots > 0))
        self.nodes, self.step, self.put_off = [Slots() for _ in range(NODES)], 0, 0
        self.begin(Ledger(self.tiers, attempt=1))

    def begin(self, ledger, origin=None):
        self.ledger, self.taking, self.sending, self.unsent = ledger, {}, {}, False
        facts = {"attempt": ledger.attempt, "peers": [], "ranks": NODES, "base": False}
        for index, node in enumerate(self.nodes):
            sources = [(index - 1) % NODES]
            node.begin(m.Begin(replicas_of=sources, origin=origin, writing=ledger.writing, **facts))

    def whole(self, without=None, copies=1):
        nodes = [node for index, node in enumerate(self.nodes) if index != without]
        return covered(
            (each for node in nodes for each in m.Inventory(copies=node.copies()).holdings), copies
        )

    def fill(self, node, shard, kind, budget):
        facts = {"shard": shard, "ranks": NODES, "bytes": 1}
        assert node.reserve(m.Reserve(attempt=1, kind=kind, budget=budget, **facts)).path, "no free slot"
        yield
        node.seal(m.Sealed(note=m.Note(xxh3="", time=NOW, **facts)))

    def send(self, shard, budget):
        while not self.nodes[shard.rank].find(shard):
            yield
        if self.rng.random() < 0.03:
            self.unsent = True
        else:
            yield from self.fill(self.nodes[(shard.rank + 1) % NODES], shard, m.Kind.REPLICA, budget)

    def end_step(self):
        ledger, rng = self.ledger, self.rng
        self.step += 1
        writing = bool(ledger.writing) and (bool(self.taking) or rng.random() < 0.9)
        ledger.learn(RankFlags(len(self.taking), 0, len(self.sending), self.unsent, writing))
        if ledger.has_room:
            budget, snapshot = (
                self.ledger.budget,
                ledger.take(self.step, not ledger.writing and rng.random() < 0.3),
            )
            for rank, node in enumerate(self.nodes):
                self.taking[rank] = self.fill(
                    node, m.ShardId(snapshot=snapshot, rank=rank), m.Kind.OWN, budget
                )
        else:
            self.put_off += not ledger.taking
        budget = self.ledger.budget
        if not ledger.sending and (snapshot := ledger.send()):
            self.unsent = False
            self.sending = {
                rank: self.send(m.ShardId(snapshot=snapshot, rank=rank), budget) for rank in range(NODES)
            }

    def advance(self, work):
        if work and next(work[rank := self.rng.choice(list(work))], "done"):
            del work[rank]

    def crash(self):
        """As the workers do it, from what the agents hold."""
        if not (found := self.whole()):
            return self.begin(Ledger(self.tiers, self.ledger.attempt + 1))
        writing = self.ledger.writing if self.ledger.writing in found else None
        replicated, self.step = next(iter(self.whole(copies=2)), None), found[0].step
        return self.begin(
            Ledger(self.tiers, self.ledger.attempt + 1, found[0], replicated, writing), found[0]
        )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("slots", "replica_slots"), RUNGS)
def test_any_fault_at_any_moment_leaves_the_promised_step(seed, slots, replica_slots):
    rng = random.Random(f"{seed} {slots} {replica_slots}")
    cluster, replicated = Cluster(rng, slots, replica_slots), set()
    for _ in range(1200):
        moves = [cluster.end_step, cluster.crash, lambda: cluster.advance(cluster.taking)]
        rng.choices([*moves, lambda: cluster.advance(cluster.sending)], [8, 0.5, 60, 10 + 10 * seed])[0]()

        ledger, whole = cluster.ledger, cluster.whole()
        assert ledger.needed - {ledger.taking} <= set(whole)
        for lost in range(NODES) if ledger.replicated else ():
            assert ledger.replicated in cluster.whole(without=lost)
        replicated.add(ledger.replicated)
        if replica_slots > 2 and ledger.writing and ledger.writing in replicated:
            assert ledger.writing in cluster.whole(copies=2)
        assert all(len(node._slots) <= cluster.tiers.states for node in cluster.nodes)

    assert cluster.ledger.whole.step > 20, "snapshots go on"
    assert (len(replicated) > 3) == bool(replica_slots), "and so do replicas"
    assert cluster.put_off == 0 or (slots, replica_slots) not in [(3, 0), (5, 3)]
    for node in cluster.nodes:
        free_all(node)


def test_a_shortage_drops_the_replica_before_the_snapshots():
    ledger, seen = Ledger(Tiers(5, 3, 1), attempt=1), []
    for step in range(1, 8):
        ledger.make_room()
        ledger.take(step, save=False)
        ledger.learn(RankFlags(short=1))
        seen.append((ledger.tiers.replicas, ledger.whole is not None))

    assert seen == [(1, True)] * 3 + [(0, True)] * 2 + [(0, False)] * 2
