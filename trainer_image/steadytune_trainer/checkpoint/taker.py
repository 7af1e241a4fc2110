"""One rank's part of a snapshot: it copies the state into its agent's memory, and seals it with a hash."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import torch

from steadytune.snapshots import SnapshotId
from steadytune.status import Trouble
from steadytune.units import seconds, show_bytes
from steadytune_trainer.checkpoint.snapshot import NotFinite, ShardLayout, Snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Peer, Unreachable
from steadytune_trainer.tiers.shard_file import hash_of


@dataclass
class Take:
    """One snapshot on one rank, as the training thread and the taking thread share it."""

    snapshot: SnapshotId
    budget: m.Budget
    contents: Callable[[], m.Contents]
    save: str | None
    """The name of the save that waits for it, if any."""
    kept: bool
    twins: bool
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

    def release(self) -> None:
        if self.wanted_at and not self.released.is_set():
            self.blocked_seconds += time.monotonic() - self.wanted_at
        self.released.set()


@dataclass
class Taken:
    missed: bool = True
    not_finite: bool = False
    twins_missed: bool = False
    short: bool = False
    seconds: float = 0
    blocked_seconds: float = 0
    cpu_seconds: float = 0
    """Neither this nor the blocked time includes mapping a slot, which happens once."""


class Taker:
    def __init__(
        self, assignment: Assignment, agent: Peer, layouts: dict[int, ShardLayout], link: Link
    ) -> None:
        """`layouts` has this rank's shard and those of its twins."""
        self._assignment, self._agent, self._layouts, self._link = assignment, agent, layouts, link
        self._mapped: dict[int, Snapshot] = {}
        self._chunk: Snapshot | None = None

    def run(self, take: Take) -> Taken:
        taken, rank = Taken(), self._assignment.rank
        try:
            self._take(take, taken)
        except NotFinite as error:
            taken.not_finite = True
            self._miss(take, str(error))
        except Unreachable as error:
            if not take.streaming:
                raise
            timeout = self._assignment.launch.spec.recovery.hang_timeout
            late = f"The volume has not answered rank {rank} for {timeout}."
            self._miss(take, late if error.timed_out else str(error))
        finally:
            take.release()
        taken.seconds = time.monotonic() - take.began
        return taken

    def _take(self, take: Take, taken: Taken) -> None:
        own = self._assignment.rank
        slots = {rank: self._reserve(take, rank) for rank in (self._layouts if take.twins else [own])}
        lacking = {rank for rank, slot in slots.items() if not (slot.path or slot.held)}
        taken.short, taken.twins_missed = any(slot.short for slot in slots.values()), bool(lacking)
        if own in lacking and not take.save:
            return
        began = time.monotonic()
        snapshots = self._map(slots)
        mapping_seconds, cpu_seconds = time.monotonic() - began, time.thread_time()
        if take.state_ready:
            take.state_ready.synchronize()
        for snapshot in snapshots.values():
            snapshot.take()
        if own in lacking:
            self._stream(take, taken.short)
        take.release()
        for rank, snapshot in snapshots.items():
            self._seal(take, rank, hash_of(snapshot.blocks()))
        taken.missed = own in lacking
        taken.blocked_seconds = max(0, take.blocked_seconds - mapping_seconds)
        taken.cpu_seconds = time.thread_time() - cpu_seconds

    def _reserve(self, take: Take, rank: int) -> m.Reserved:
        assignment = self._assignment
        return self._agent.reserve(
            m.Reserve(
                attempt=assignment.attempt,
                shard=m.ShardId(snapshot=take.snapshot, rank=rank),
                ranks=assignment.ranks,
                bytes=self._layouts[rank].file_bytes,
                kind=m.Kind.OWN if rank == assignment.rank else m.Kind.REPLICA,
                budget=take.budget,
            )
        )

    def _map(self, slots: dict[int, m.Reserved]) -> dict[int, Snapshot]:
        for freed in self._mapped.keys() - {*[*slots.values()][-1].live}:
            self._mapped.pop(freed).release()
        for rank, slot in slots.items():
            if slot.path and slot.slot not in self._mapped:
                self._mapped[slot.slot] = self._buffer(rank, slot.path)
        return {rank: self._mapped[slot.slot] for rank, slot in slots.items() if slot.path}

    def _buffer(self, rank: int, path: str | None) -> Snapshot:
        layout = self._layouts[rank]
        snapshot = Snapshot(layout, layout.device, path)
        if snapshot.why_unpinned:
            self._link.set_trouble(
                Trouble.SNAPSHOTS_UNPINNED,
                f"Rank {self._assignment.rank} cannot pin its snapshot in host memory "
                f"({snapshot.why_unpinned}), so each save may hold up training for longer. Check the node's "
                "free memory and the container's memlock limit.",
            )
        return snapshot

    def _stream(self, take: Take, short: bool) -> None:
        """Without a slot, the agent writes each chunk as it is copied, and training waits."""
        assignment, take.streaming = self._assignment, True
        chunk = self._chunk = self._chunk or self._buffer(assignment.rank, None)
        if short:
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
        self._agent.seal(m.Sealed(note=note, contents="" if rank else take.contents().model_dump_json()))

    def _miss(self, take: Take, error: str) -> None:
        if take.save:
            shard = m.ShardId(snapshot=take.snapshot, rank=self._assignment.rank)
            self._agent.miss(m.Missed(save=take.save, shard=shard, error=error))
