"""The state that an attempt may begin from: a checkpoint, or a snapshot in the agents' memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from steadytune.spec import CommonSpec
from steadytune.status.snapshots import SnapshotId, Source
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged, Manifest
from steadytune.store.retention import must_keep
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.load import SliceReader, likeliest_first
from steadytune_trainer.checkpoint.restoring.sources import PeerShard, ShardFile, ShardSource
from steadytune_trainer.checkpoint.state import check_fit
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.tiers.messages import Copy, Kind, ShardId


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    """For a snapshot, the place that it has or would have on the volume."""
    manifest: Manifest
    source: Source = Source.VOLUME
    copies: list[tuple[int, Copy]] = field(default_factory=list)
    """For each shard of a snapshot, the node to read it from."""
    metrics: str = ""
    saved: bool = True
    """Whether the volume has it."""
    writing: SnapshotId | None = None
    """A snapshot whose save has begun and not ended."""
    replicated: SnapshotId | None = None

    @property
    def snapshot(self) -> SnapshotId:
        return SnapshotId(attempt=self.checkpoint.attempt, step=self.checkpoint.step)

    @property
    def in_memory(self) -> bool:
        return self.source is not Source.VOLUME

    def describe(self) -> str:
        step = self.checkpoint.step
        return f"the snapshot of step {step}" if self.in_memory else f"the checkpoint at step {step}"

    def load(
        self, context: CommonContext, agents: Agents, state: Mapping[str, torch.Tensor], grid: Grid
    ) -> None:
        """Fills this rank's part of `state`. Not collective."""
        check_fit(self.manifest, state)
        reader = SliceReader(likeliest_first(self.shards(agents), context.group.rank, grid))
        slices = {name: (local(each), place_of(each)[0]) for name, each in state.items()}
        reader.fill(slices, context.link.tick)

    def shards(self, agents: Agents) -> list[ShardSource]:
        if not self.in_memory:
            return [ShardFile(self.checkpoint.path / shard.name) for shard in self.manifest.files]
        return [
            ShardFile(Path(copy.path))
            if node == agents.node
            else PeerShard(agents.peer(node), copy.note.shard)
            for node, copy in self.copies
        ]


def open_snapshot(snapshot: SnapshotId, agents: Agents, folder: RunFolder, spec: CommonSpec) -> Origin:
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
    return Origin(
        checkpoint,
        contents.manifest,
        copies=copies,
        source=Source.MEMORY if in_place else Source.PEER,
        metrics=contents.metrics,
        saved=checkpoint.is_committed(),
        writing=must_save,
        replicated=next(older, None) if in_place else snapshot,
    )


def _nearest(shard: ShardId, agents: Agents) -> tuple[int, Copy]:
    found = ((node, member.inventory.copy_of(shard)) for node, member in enumerate(agents.members))
    return min(((node, copy) for node, copy in found if copy), key=lambda pair: pair[1].kind is not Kind.OWN)
