"""The agent's memory. Each slot is a memfd: it outlives the workers, and always dies with the agent.

The agent maps a slot only while it reads it. Otherwise the kernel would count the slots against the agent,
and kill it before any worker when memory runs out.
"""

import ctypes
import itertools
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.runtime import memory
from steadytune_trainer.tiers.messages import Begin, Budget, Copy, Kind, Reserve, Reserved, Sealed, ShardId
from steadytune_trainer.tiers.plan import SPARE_SHARE

BLOCK_BYTES = 32 << 20


class Absent(LookupError):
    """The node does not have that shard."""


@dataclass(eq=False)
class Slot:
    number: int
    descriptor: int
    bytes: int
    group: tuple[Kind, int, int]
    """The kind, the rank and the number of ranks that it is for."""
    shard: ShardId | None = None
    sealed: Sealed | None = None
    users: int = 0

    @property
    def kind(self) -> Kind:
        return self.group[0]

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self.descriptor}"

    @property
    def age(self) -> tuple[int, int]:
        return self.shard.snapshot.order if self.shard and self.sealed else (-1, 0)

    def blocks(self) -> Iterator[memoryview]:
        """Page-aligned. Each is unmapped when its last user lets go of it."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        for start in range(0, self.bytes, BLOCK_BYTES):
            size = min(BLOCK_BYTES, self.bytes - start)
            yield memoryview(mmap.mmap(self.descriptor, size, flags, mmap.PROT_READ, offset=start))


class Slots:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        """Guards the slots, and the state of those who wait for them. Each report needs it, so nothing that
        scales with a slot's size may happen under it."""
        self._slots: list[Slot] = []
        self._numbers = itertools.count(1)
        self._plan: Begin | None = None
        self._closer, self._closing = ThreadPoolExecutor(1, "free"), 0

    def copies(self) -> list[Copy]:
        with self.changed:
            return [Copy(note=s.sealed.note, kind=s.kind, path=s.path) for s in self._slots if s.sealed]

    def find(self, shard: ShardId, sealed: bool = True) -> Slot | None:
        with self.changed:
            return next((s for s in self._slots if s.shard == shard and bool(s.sealed) == sealed), None)

    @contextmanager
    def using(self, shard: ShardId, sealed: bool = True) -> Iterator[Slot]:
        """Meanwhile the slot is neither reused nor freed."""
        with self.changed:
            if (slot := self.find(shard, sealed)) is None:
                raise Absent(f"The shard of rank {shard.rank} at step {shard.snapshot.step} is not there.")
            slot.users += 1
        try:
            yield slot
        finally:
            with self.changed:
                slot.users -= 1

    def reserve(self, request: Reserve) -> Reserved:
        with self.changed:
            if request.kind is Kind.OWN:
                self._trim(request.budget)
            if request.kind is not Kind.BASE and self.find(request.shard):
                return Reserved(held=True, live=self._live())
            slot, short = self._choose(request)
            if slot is None:
                return Reserved(short=short, live=self._live())
            self.forget(request.shard)
            slot.shard, slot.sealed = request.shard, None
            return Reserved(path=slot.path, slot=slot.number, short=short, live=self._live())

    def prepare(self, request: Reserve) -> Reserved:
        """Returns a slot that the worker has not mapped yet, for a later snapshot. It stays as it is."""
        with self.changed:
            self._trim(request.budget)
            slot = next(
                (each for each in self._group_for(request) if each.number not in request.mapped), None
            )
            if not slot and self._may_add(request):
                slot = self._create(request)
            if slot is None or slot.bytes != request.bytes:
                return Reserved()
            return Reserved(path=slot.path, slot=slot.number)

    def seal(self, sealed: Sealed) -> None:
        with self.changed, self.using(sealed.note.shard, sealed=False) as slot:
            if slot.bytes != sealed.note.bytes:
                raise Absent("The slot has another size.")
            slot.sealed = sealed
            self.changed.notify_all()

    def forget(self, shard: ShardId | None) -> None:
        """Its slot stays, for another snapshot."""
        with self.changed:
            for slot in self._slots:
                if slot.shard == shard:
                    slot.shard = slot.sealed = None

    def begin(self, plan: Begin) -> None:
        """What is past the attempt's origin belongs to a history that has been left."""
        with self.changed:
            self._plan, newest = plan, plan.origin.order if plan.origin else (0, 0)
            for slot in list(self._slots):
                if slot.kind is Kind.BASE:
                    if not (plan.base and slot.group[2] == plan.ranks):
                        self._free(slot)
                elif slot.age > newest:
                    self.forget(slot.shard)

    def _choose(self, request: Reserve) -> tuple[Slot | None, bool]:
        """Returns a slot, and whether there was no memory for one that the plan has.

        It takes one that the worker has mapped, else a new one while the plan has one, else the oldest.
        """
        _, keep = request.budget.allowance(request.kind)
        free = _unneeded(self._group_for(request), keep)
        if mapped := [slot for slot in free if slot.number in request.mapped]:
            return mapped[0], False
        wants_new = not free if request.handover else self._may_add(request)
        if wants_new and (slot := self._create(request)):
            return slot, False
        return next(iter(_unneeded(self._group_for(request), keep)), None), wants_new

    def _may_add(self, request: Reserve) -> bool:
        """Whether the plan has one more such slot. Another request may take it while memory is freed."""
        if request.kind is Kind.REPLICA and not (self._plan and request.shard.rank in self._plan.replicas_of):
            return False
        most, _ = request.budget.allowance(request.kind)
        self.changed.wait_for(lambda: len(self._group_for(request)) >= most or not self._closing)
        return len(self._group_for(request)) < most

    def _group_for(self, request: Reserve) -> list[Slot]:
        """Returns the slots of the request's kind and rank, after freeing those of another size."""
        group, (_, keep) = _group_of(request), request.budget.allowance(request.kind)
        for slot in _unneeded([each for each in self._slots if each.group == group], keep):
            if slot.bytes != request.bytes:
                self._free(slot)
        return [slot for slot in self._slots if slot.group == group]

    def _create(self, request: Reserve) -> Slot | None:
        """Returns None if it would break the rule that the plan was made by."""
        self.changed.wait_for(lambda: not self._closing)
        # The kernel gives a slot its pages only as they are written.
        written = sum(512 * os.fstat(slot.descriptor).st_blocks for slot in self._slots)
        wanted = request.bytes + sum(slot.bytes for slot in self._slots)
        if wanted > SPARE_SHARE * (memory.available_bytes() + written):
            return None
        descriptor = _memfd(f"steadytune-{request.kind}-{request.shard.rank}")
        os.ftruncate(descriptor, request.bytes)
        self._slots.append(Slot(next(self._numbers), descriptor, request.bytes, _group_of(request)))
        return self._slots[-1]

    def _trim(self, budget: Budget) -> None:
        """Frees what an earlier layout, a handover or a larger plan has left."""
        groups, plan = defaultdict(list), self._plan
        for slot in self._slots:
            groups[slot.group].append(slot)
        for (kind, rank, ranks), slots in groups.items():
            most, keep = budget.allowance(kind)
            planned = plan and ranks == plan.ranks and (kind is not Kind.REPLICA or rank in plan.replicas_of)
            if kind is not Kind.BASE:
                surplus = len(slots) - (most if planned else 0)
                for slot in _unneeded(slots, keep)[: max(0, surplus)]:
                    self._free(slot)

    def _free(self, slot: Slot) -> None:
        if not slot.users:
            self._slots.remove(slot)
            self._closing += 1
            self._closer.submit(self._close, slot)

    def _close(self, slot: Slot) -> None:
        """The kernel frees the pages within this call, which takes a sixth of a second for each GiB."""
        os.close(slot.descriptor)
        with self.changed:
            self._closing -= 1
            self.changed.notify_all()

    def _live(self) -> list[int]:
        return [slot.number for slot in self._slots]


def _memfd(name: str) -> int:
    """The builds of Python from conda lack `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _group_of(request: Reserve) -> tuple[Kind, int, int]:
    return request.kind, request.shard.rank, request.ranks


def _unneeded(slots: list[Slot], keep: list[SnapshotId]) -> list[Slot]:
    """The oldest first."""
    free = (slot for slot in slots if not (slot.users or (slot.shard and slot.shard.snapshot in keep)))
    return sorted(free, key=lambda slot: slot.age)
