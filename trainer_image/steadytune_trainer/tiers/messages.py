"""What workers and agents say to an agent about its tiers, and what it answers. Every field is bounded."""

from enum import StrEnum
from typing import Annotated

from pydantic import AwareDatetime, ConfigDict, Field

from steadytune.bounded import Message, Whole
from steadytune.records import Record
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.snapshots import MOST_SHARDS, Holding, SnapshotId
from steadytune.store.manifest import Manifest
from steadytune_trainer.tiers.plan import MOST_SLOTS

MOST_NODES = 1024
MOST_RANKS = 128 * MOST_NODES
BASE = SnapshotId(attempt=0, step=0)
"""The frozen weights are a snapshot that never changes."""
MISMATCH = "it does not match its hash"

Name = Annotated[str, Field(max_length=256)]
Rank = Annotated[int, Field(ge=0, le=MOST_RANKS)]
Ranks = Annotated[list[Rank], Field(max_length=MOST_SHARDS)]
Slots = Annotated[int, Field(ge=0, le=MOST_SLOTS)]
Snapshots = Annotated[list[SnapshotId], Field(max_length=2 * MOST_SLOTS)]


class Address(Record):
    model_config = ConfigDict(frozen=True)

    host: Name
    port: Annotated[int, Field(ge=1, le=65535)]

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class ShardId(Record):
    model_config = ConfigDict(frozen=True)

    snapshot: SnapshotId
    rank: Rank


class Kind(StrEnum):
    OWN = "own"
    REPLICA = "replica"
    BASE = "base"


class Note(Record):
    """What is known of a shard once all of its bytes are there."""

    shard: ShardId
    ranks: Rank
    bytes: Whole
    xxh3: Name
    time: AwareDatetime
    items: Whole = 0
    blocked_seconds: float = 0
    kept: bool = True
    """Otherwise it serves one save, and goes with its attempt."""
    label: Name = ""
    """Of frozen weights: what they were made from."""


class Contents(Record):
    """What a snapshot holds besides tensors. It travels with the first shard, as JSON that no agent parses
    before a commit."""

    manifest: Manifest
    """Without its files and timings."""
    metrics: str = ""
    """The lines of `metrics.jsonl` since the last commit."""
    must_save: SnapshotId | None = None
    """The snapshot that was on its way to the volume, which may be this one."""


class Sealed(Record):
    note: Note
    contents: str = ""


class Budget(Record):
    """How many slots each rank may have, and which snapshots must stay in them."""

    slots: Slots = 1
    keep: Snapshots = []
    replica_slots: Slots = 0
    keep_replicas: Snapshots = []

    def allowance(self, kind: Kind) -> tuple[int, list[SnapshotId]]:
        if kind is Kind.REPLICA:
            return self.replica_slots, self.keep_replicas
        return (self.slots, self.keep) if kind is Kind.OWN else (1, [])


class Reserve(Record):
    attempt: Whole
    """The caller's. A straggler from an earlier one is refused."""
    shard: ShardId
    ranks: Rank
    bytes: Annotated[Whole, Field(gt=0)]
    kind: Kind
    budget: Budget = Budget()
    handover: bool = False
    """The sender is leaving, so the shard gets a slot beyond the plan if there is memory."""
    mapped: Annotated[list[Whole], Field(max_length=64)] = []
    """The slots that the worker can fill at once."""


class Reserved(Record):
    path: Name | None = None
    """Where the node's own processes can open the slot. None if there is none, or no need for one."""
    slot: int = 0
    held: bool = False
    short: bool = False
    live: list[int] = []
    """The slots that still exist. A worker must unmap the others, or their memory is not freed."""


class Missed(Record):
    """A worker could not take the snapshot for a save."""

    save: Name
    shard: ShardId
    error: Message


class Stream(Record):
    """Without a slot, a worker passes its shard to the agent piece by piece."""

    save: Name
    shard: ShardId
    ranks: Rank
    bytes: Whole


class Send(Record):
    shard: ShardId
    nodes: Annotated[list[Annotated[int, Field(ge=0, lt=MOST_NODES)]], Field(max_length=8)]
    budget: Budget


class Sent(Record):
    error: Message | None = None
    short: bool = False
    cpu_seconds: float = 0


class Copy(Record):
    note: Note
    kind: Kind
    path: Name


class Inventory(Record):
    copies: list[Copy] = []
    leaving: bool = False
    saved: SnapshotId | None = None
    """The last that this agent has committed."""
    committing: SnapshotId | None = None
    removing: SnapshotId | None = None
    """One whose shards it is about to take off the volume, after a try that failed."""

    @property
    def holdings(self) -> list[Holding]:
        found: dict[SnapshotId, Holding] = {}
        for note in (each.note for each in self.copies if each.note.kept and each.kind is not Kind.BASE):
            snapshot = note.shard.snapshot
            empty = Holding(snapshot=snapshot, ranks=note.ranks, shards=[], time=note.time)
            found.setdefault(snapshot, empty).shards.append(note.shard.rank)
        return list(found.values())

    def copy_of(self, shard: ShardId) -> Copy | None:
        return next((each for each in self.copies if each.note.shard == shard), None)


class Read(Record):
    shard: ShardId
    ranges: Annotated[list[tuple[Whole, Whole]], Field(max_length=1 << 17)]
    """Offsets and lengths."""


class Begin(Record):
    """An attempt has its state, and its workers have met."""

    attempt: Whole
    peers: Annotated[list[Address], Field(max_length=MOST_NODES)]
    """By node index."""
    ranks: Rank
    replicas_of: Ranks
    origin: SnapshotId | None
    writing: SnapshotId | None
    base: bool


class Write(Record):
    save: Name
    snapshot: SnapshotId
    shards: Ranks


class Receipt(Record):
    """How far the write of a shard is."""

    rank: Rank
    fraction: float = 0
    idle_seconds: float = 0
    running: bool = False
    absent: bool = False
    """The node does not have the shard, and will not get it."""
    error: Message | None = None
    superseded: int | None = None
    note: Note | None = None
    """Once the shard is durable."""
    write_seconds: float = 0


class Save(Record):
    """Starts a save, or asks how it goes."""

    save: Name
    """Tells one try from the next."""
    snapshot: SnapshotId
    ranks: Rank
    blocking: bool = False
    """Training waits for all of it."""
    kept: bool = True
    taken: bool = False
    """The snapshot is complete, so a shard that is not there will never come."""


class SaveState(Record):
    fraction: float = 0
    over: bool = False
    """Nothing reads its slots any more."""
    stuck: bool = False
    checkpoint: CheckpointStatus | None = None
    error: Message | None = None
    superseded: int | None = None
    """The attempt of another job that has taken the folder."""


class StoreRequest(Record):
    """Sets `key` to `value`, adds `increment` to it, or waits a little for it. Or it only asks for news."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    attempt: Whole = 0
    known: Whole = 0
    """How many entries the caller has."""
    key: Annotated[str, Field(max_length=1024)] = ""
    value: Annotated[bytes, Field(max_length=1 << 20)] | None = None
    increment: Annotated[int, Field(gt=-(2**62), lt=2**62)] | None = None
    wait: bool = False
