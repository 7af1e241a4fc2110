"""Snapshots in the agents' memory, as the reports, the orders and the status know them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from pydantic import AwareDatetime, ConfigDict, Field

from steadytune.bounded import Message, Whole
from steadytune.records import Record

MOST_SHARDS = 4096
"""Of one snapshot on one node."""


class Source(StrEnum):
    """Where a restart finds its state, from the nearest to the farthest. Each is also a tier."""

    MEMORY = "memory"
    PEER = "peer"
    VOLUME = "volume"

    def describe(self) -> str:
        return {"memory": "memory", "peer": "a peer's memory", "volume": "the volume"}[self]


class Ordered:
    """A snapshot or a checkpoint, which has an `attempt` and a `step`."""

    @property
    def order(self: Any) -> tuple[int, int]:
        """Sorts oldest first, never by a clock. A later attempt's is newer even at a lower step."""
        return self.attempt, self.step

    def __lt__(self, other: "Ordered") -> bool:
        return self.order < other.order


class SnapshotId(Record, Ordered):
    """Shards belong together only if both numbers agree, so no restart can mix two histories."""

    model_config = ConfigDict(frozen=True)

    attempt: Whole
    step: Whole


class Holding(Record):
    """What one agent has of one snapshot."""

    snapshot: SnapshotId
    ranks: Whole
    """How many shards the whole has."""
    shards: list[Whole] = Field(max_length=MOST_SHARDS)
    """By their ranks. Replicas count too."""
    time: AwareDatetime


def covered(holdings: Iterable[Holding], copies: int = 1) -> list[SnapshotId]:
    """The snapshots that have every shard on so many agents, the newest first."""
    counts: dict[tuple[SnapshotId, int], Counter[int]] = defaultdict(Counter)
    for each in holdings:
        counts[each.snapshot, each.ranks].update({rank for rank in each.shards if rank < each.ranks})
    whole = {
        snapshot
        for (snapshot, ranks), count in counts.items()
        if len(count) == ranks and min(count.values(), default=0) >= copies
    }
    return sorted(whole, reverse=True)


class Kept(Record):
    """A snapshot that all ranks have in one tier."""

    snapshot: SnapshotId
    time: AwareDatetime
    """When its step ended."""
    seconds: float | None = None
    """From then until the leader's shard was in the tier."""


class Flush(Record):
    """A write of a snapshot to the volume that the driver has asked for."""

    snapshot: SnapshotId
    fraction: float = 0
    over: bool = False
    """The snapshot is written, or can never be."""
    error: Message | None = None
    """Why the last try failed."""


class SnapshotStatus(Record):
    """The newest snapshot that all ranks have in memory."""

    step: Whole
    """The last step whose result it holds. A crashed worker goes on from here."""
    attempt: Whole
    """The attempt that took it."""
    time: AwareDatetime
    """When it was taken."""
    seconds: float | None = None
    """How long the last snapshot took to copy and hash."""
    replicated_step: Whole | None = None
    """The newest step that is also on other nodes. After a lost node, the job goes on from here."""
    replicated_time: AwareDatetime | None = None
    """When that one was taken."""
    replicated_seconds: float | None = None
    """How long after its step the last replica was complete."""
