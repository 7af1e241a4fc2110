"""One rank's part of a snapshot: it copies the state into its agent's memory, and seals it with a hash."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import torch

from steadytune.status.job import Trouble
from steadytune.status.snapshots import SnapshotId
from steadytune.units import seconds, show_bytes
from steadytune_trainer.checkpoint.saving.mapping import MappedSlots
from steadytune_trainer.checkpoint.saving.snapshot import NotFinite, ShardLayout, Snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Peer, Unreachable
from steadytune_trainer.tiers.shard_file import hash_of


@dataclass
class Take:
    """One snapshot on one rank, as the training thread and the taking thread share it."""

    snapshot: SnapshotId
    budget: m.Budget
    contents: m.Contents
    save: str | None
    """The name of the save that waits for it, if any."""
    kept: bool
    with_replicas: bool
    """Whether it also takes the shards of the ranks on other nodes that have the same slices."""
    blocked_seconds: float = 0
    state_ready: "torch.cuda.Event | None" = None
    began: float = field(default_factory=time.monotonic)
    when: datetime = field(default_factory=lambda: datetime.now(UTC))
    wanted_at: float | None = None
    """Since when the optimizer has been waiting for the copy."""
    streaming: bool = False
    released: threading.Event = field(default_factory=threading.Event)
    """The state is not read any more."""
    missed: bool = True
    not_finite: bool = False
    replicas_missed: bool = False
    short: bool = False
    seconds: float = 0
    cpu_seconds: float = 0
    mapping_seconds: float = 0
    """It waited so long for a slot to be mapped, which says nothing of what later snapshots will cost."""

    def release(self) -> None:
        if self.wanted_at and not self.released.is_set():
            self.blocked_seconds += time.monotonic() - self.wanted_at
        self.released.set()


class Taker:
    def __init__(self, context: CommonContext, agent: Peer, layouts: dict[int, ShardLayout]) -> None:
        """`layouts` has this rank's shard, and those that it takes as replicas."""
        self._assignment = context.assignment
        self._link = context.link
        self._agent = agent
        self._layouts = layouts
        self.slots = MappedSlots(context, agent, layouts)
        self._chunk: Snapshot | None = None

    def run(self, take: Take) -> Take:
        """Returns it with its outcome."""
        try:
            self._take(take)
        except NotFinite as error:
            take.not_finite = True
            self._miss(take, str(error))
        except Unreachable as error:
            if not take.streaming:
                raise
            timeout = self._assignment.launch.spec.recovery.hang_timeout
            late = f"The volume has not answered rank {self._assignment.rank} for {timeout}."
            self._miss(take, late if error.timed_out else str(error))
        finally:
            take.release()
        take.seconds = time.monotonic() - take.began
        return take

    def close(self) -> None:
        self.slots.close()
        if self._chunk:
            self._chunk.release()

    def _take(self, take: Take) -> None:
        own = self._assignment.rank
        shards = (
            m.ShardId(snapshot=take.snapshot, rank=rank)
            for rank in (self._layouts if take.with_replicas else [own])
        )
        slots = {shard.rank: self.slots.reserve(shard, take.budget) for shard in shards}
        lacking = {rank for rank, slot in slots.items() if not (slot.path or slot.held)}
        take.short, take.replicas_missed = any(slot.short for slot in slots.values()), bool(lacking)
        if own in lacking and not take.save:
            return
        began = time.monotonic()
        snapshots = {rank: self.slots.get(rank, slot) for rank, slot in slots.items() if slot.path}
        take.mapping_seconds, cpu_seconds = time.monotonic() - began, time.thread_time()
        if take.state_ready:
            take.state_ready.synchronize()
        for snapshot in snapshots.values():
            snapshot.take()
        if own in lacking:
            self._stream(take)
        take.release()
        for rank, snapshot in snapshots.items():
            self._seal(take, rank, hash_of(snapshot.blocks()))
        take.missed = own in lacking
        take.cpu_seconds = time.thread_time() - cpu_seconds

    def _stream(self, take: Take) -> None:
        """Without a slot, the agent writes each chunk as it is copied, and training waits."""
        assignment, take.streaming = self._assignment, True
        chunk = self._chunk = self._chunk or self.slots.buffer(assignment.rank, None)
        if take.short:
            needed = chunk.layout.file_bytes * assignment.ranks_on_host
            self._link.set_trouble(
                Trouble.SAVES_BLOCK,
                f"Snapshots need {show_bytes(needed)} of host memory on each node and "
                f"{show_bytes(memory.available_bytes())} is free, so training waits for each save. Raise "
                "spec.resources.limits.memory.",
            )

        def blocks() -> Iterator[memoryview]:
            yield from chunk.blocks()
            take.release()

        assert take.save
        shard = m.ShardId(snapshot=take.snapshot, rank=assignment.rank)
        request = m.Stream(save=take.save, shard=shard, ranks=assignment.ranks, bytes=chunk.layout.file_bytes)
        patience = seconds(assignment.launch.spec.recovery.hang_timeout)
        replace(self._agent, timeout_seconds=patience).stream(request, blocks())
        self._seal(take, assignment.rank, xxh3="")

    def _seal(self, take: Take, rank: int, xxh3: str) -> None:
        layout = self._layouts[rank]
        note = m.Note(
            shard=m.ShardId(snapshot=take.snapshot, rank=rank),
            ranks=self._assignment.ranks,
            bytes=layout.file_bytes,
            xxh3=xxh3,
            time=take.when,
            items=layout.items,
            blocked_seconds=take.blocked_seconds,
            kept=take.kept,
        )
        self._agent.seal(m.Sealed(note=note, contents="" if rank else take.contents.model_dump_json()))

    def _miss(self, take: Take, error: str) -> None:
        if take.save:
            shard = m.ShardId(snapshot=take.snapshot, rank=self._assignment.rank)
            self._agent.miss(m.Missed(save=take.save, shard=shard, error=error))
