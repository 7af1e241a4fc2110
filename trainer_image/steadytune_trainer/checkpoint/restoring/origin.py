"""The state that an attempt may begin from: a checkpoint, or a snapshot in the agents' memory."""

from dataclasses import dataclass
from pathlib import Path

from steadytune.spec import JobSpec
from steadytune.status.snapshots import SnapshotId, Source
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged, Manifest
from steadytune.store.retention import must_keep
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.sources import PeerShard, ShardFile, ShardSource
from steadytune_trainer.tiers.messages import Copy, Kind, ShardId


@dataclass(frozen=True)
class InMemory:
    copies: list[tuple[int, Copy]]
    """For each shard, the node to read it from."""
    source: Source
    metrics: str
    saved: bool
    """Whether it is a checkpoint too."""
    writing: SnapshotId | None
    """A snapshot whose save has begun and not ended."""
    replicated: SnapshotId | None


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    """For a snapshot, the place that it has or would have on the volume."""
    manifest: Manifest
    memory: InMemory | None = None

    @property
    def snapshot(self) -> SnapshotId:
        return SnapshotId(attempt=self.checkpoint.attempt, step=self.checkpoint.step)

    @property
    def source(self) -> Source:
        return self.memory.source if self.memory else Source.VOLUME

    def describe(self) -> str:
        step = self.checkpoint.step
        return f"the snapshot of step {step}" if self.memory else f"the checkpoint at step {step}"

    def shards(self, agents: Agents) -> list[ShardSource]:
        if self.memory is None:
            return [ShardFile(self.checkpoint.path / shard.name) for shard in self.manifest.files]
        return [
            ShardFile(Path(copy.path))
            if node == agents.node
            else PeerShard(agents.peer(node), copy.note.shard)
            for node, copy in self.memory.copies
        ]


def open_snapshot(snapshot: SnapshotId, agents: Agents, folder: RunFolder, spec: JobSpec) -> Origin:
    copies = [
        _nearest(ShardId(snapshot=snapshot, rank=rank), agents) for rank in range(agents.ranks_of(snapshot))
    ]
    contents = agents.peer(copies[0][0]).contents(copies[0][1].note.shard)
    in_place = len(copies) == spec.ranks and all(
        copy.kind is Kind.OWN and node == rank // agents.workers for rank, (node, copy) in enumerate(copies)
    )
    checkpoint, must_save = Checkpoint.of(folder, *snapshot.order), contents.must_save
    if must_save and Checkpoint.of(folder, *must_save.order).is_committed():
        must_save = None
    if must_save and must_save not in agents.snapshots():
        if must_keep(must_save.step, contents.manifest.loop.scores, spec):
            raise Damaged(f"step {must_save.step} must be saved, and its snapshot was lost during the write")
        must_save = None
    # Until this attempt has a replica, a new node's shards exist only as replicas of this snapshot.
    older = (each for each in agents.snapshots(copies=2) if each.order <= snapshot.order)
    memory = InMemory(
        copies=copies,
        source=Source.MEMORY if in_place else Source.PEER,
        metrics=contents.metrics,
        saved=checkpoint.is_committed(),
        writing=must_save,
        replicated=next(older, None) if in_place else snapshot,
    )
    return Origin(checkpoint, contents.manifest, memory)


def _nearest(shard: ShardId, agents: Agents) -> tuple[int, Copy]:
    found = ((node, member.inventory.copy_of(shard)) for node, member in enumerate(agents.members))
    return min(((node, copy) for node, copy in found if copy), key=lambda pair: pair[1].kind is not Kind.OWN)
