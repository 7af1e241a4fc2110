"""The state that an attempt may begin from: a checkpoint, or a snapshot in the agents' memory."""

from dataclasses import dataclass
from pathlib import Path

from steadytune.status.snapshots import SnapshotId, Source
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Manifest
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.sources import PeerShard, ShardFile, ShardSource
from steadytune_trainer.tiers.messages import Copy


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
