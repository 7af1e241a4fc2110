"""How many slots a node has for snapshots, and which nodes hold its replicas. Pure."""

from dataclasses import dataclass, replace
from typing import Self

from steadytune.spec import CommonSpec

SPARE_SHARE = 0.8
"""Of the memory that the workers leave, so much may go to the tiers. The estimate may be low."""

# A rank's slots for its own shards, and a holder's slots for that rank's replicas. What each rung adds:
_RUNGS = (
    (1, 0),  # A save does not block training. Nothing is kept.
    (2, 0),  # One snapshot stays whole while the next is taken, but not during a write to the volume.
    (3, 0),  # Snapshots go on during a write.
    (3, 2),  # A replica stays whole while the next is sent. During a write, a snapshot waits for a send.
    (4, 2),  # It waits only for a send that takes longer than the interval.
    (4, 3),  # The step that is being written keeps its replica, so the write outlives a lost node.
    (5, 3),  # A snapshot never waits.
)
MOST_SLOTS = _RUNGS[-1][0]


@dataclass(frozen=True)
class Tiers:
    slots: int = 1
    replica_slots: int = 0
    replicas: int = 0
    """How many other nodes hold each shard."""
    base: bool = False
    """Whether the frozen weights are kept too."""

    @classmethod
    def wanted(cls, spec: CommonSpec, hybrid: bool = False) -> Self:
        """With room for everything. `hybrid` says that every node has the whole state, so nothing is sent."""
        memory = spec.checkpoint.memory
        if not (spec.checkpoint.enabled and memory.enabled):
            return cls()
        replicas = min(1 if memory.replicas is None else memory.replicas, spec.nodes - 1)
        slots, replica_slots = _RUNGS[-1] if replicas else (3, 0)
        return cls(3 if hybrid else slots, replica_slots, replicas, base=True)

    @property
    def keeps(self) -> bool:
        """Whether a restart can use a snapshot."""
        return self.slots > 1

    @property
    def states(self) -> int:
        """How many times a node holds its share of the state."""
        return self.slots + self.replicas * self.replica_slots

    def describe(self) -> str:
        if not self.keeps:
            return "Every restart reads the last checkpoint from the volume."
        lost = "a peer's memory" if self.replicas else "the volume"
        return f"A crash restarts from memory, and a lost node from {lost}."

    def smaller(self) -> Self:
        lower = [rung for rung in _RUNGS if rung < (self.slots, self.replica_slots)]
        slots, replica_slots = lower[-1] if lower else _RUNGS[0]
        replicas = self.replicas if replica_slots else 0
        return replace(self, slots=slots, replica_slots=replica_slots, replicas=replicas)

    def within(self, spare_bytes: float, state_bytes: int, base_bytes: int) -> Self:
        """As much as fits on a node. The frozen weights only save time, so they come last."""
        room, tiers = SPARE_SHARE * spare_bytes, self
        while tiers.keeps and tiers.states * state_bytes > room:
            least = (tiers.slots, tiers.replica_slots) == (3, 2) and tiers.replicas > 1
            tiers = replace(tiers, replicas=tiers.replicas - 1) if least else tiers.smaller()
        base = (
            self.base and tiers.keeps and (not base_bytes or tiers.states * state_bytes + base_bytes <= room)
        )
        return replace(tiers, base=base)


def holders(hosts: list[str], replicas: int) -> list[list[int]]:
    """For each node, the nodes that hold its replicas: on other machines if it can, and evenly spread."""
    count = len(hosts)

    def collisions(offset: int) -> int:
        return sum(hosts[node] == hosts[(node + offset) % count] for node in range(count))

    offsets = sorted(range(1, count), key=collisions)
    rings = ([(node + offset) % count for offset in offsets] for node in range(count))
    return [
        sorted(ring, key=lambda other: hosts[other] == host)[:replicas]
        for host, ring in zip(hosts, rings, strict=True)
    ]
