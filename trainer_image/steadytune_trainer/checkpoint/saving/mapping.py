"""Maps and pins the agent's slots on a thread of its own, before a snapshot needs them.

That takes a second or more for each GiB, and training would stand still for it if a snapshot did it.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from steadytune.status.job import Trouble
from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout, Snapshot
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Peer

SMALL_BYTES = 16 << 20
"""A snapshot maps a slot of this size itself, as that takes only milliseconds."""


class MappedSlots:
    def __init__(self, context: CommonContext, agent: Peer, layouts: dict[int, ShardLayout]) -> None:
        """`layouts` has the shards that this rank takes: its own, and any replicas."""
        self._context, self._agent, self._layouts = context, agent, layouts
        self._thread = ThreadPoolExecutor(1, "map")
        self._mapped: dict[int, tuple[int, Snapshot]] = {}
        """By slot, with the rank that it is for."""
        self._preparing: Future[bool] | None = None
        self._is_small = sum(each.file_bytes for each in layouts.values()) <= SMALL_BYTES
        self._may_ask = not self._is_small
        self._is_settled = self._is_small
        """Whether the agent has once had no further slot to give. No snapshot is put off for one then."""

    def prepare(self, budget: m.Budget, *, busy: bool) -> bool:
        """Begins to map one more slot, if there is one. Returns whether a snapshot would find its slots.

        `busy` says that a copy is under way, whose slot the budget does not count yet.
        """
        if self._preparing and self._preparing.done():
            self._may_ask, self._preparing = self._preparing.result(), None
            self._is_settled |= not self._may_ask
        counts = {rank: len(self._numbers(rank)) for rank in self._layouts}
        plan = {rank: budget.allowance(self._kind(rank)) for rank in self._layouts}
        lacking = {rank: keep for rank, (most, keep) in plan.items() if counts[rank] < most}
        if lacking and self._may_ask and not self._preparing:
            neediest = min(lacking, key=lambda rank: counts[rank])
            self._preparing = self._thread.submit(self._map_next, neediest, budget)
        return self._is_settled or all(counts[rank] > len(keep) + busy for rank, keep in lacking.items())

    def _numbers(self, rank: int) -> list[int]:
        """Of that rank's slots that are mapped. Small ones need no preference."""
        return [] if self._is_small else [slot for slot, (own, _) in [*self._mapped.items()] if own == rank]

    def _request(self, shard: m.ShardId, budget: m.Budget) -> m.Reserve:
        assignment = self._context.assignment
        return m.Reserve(
            attempt=assignment.attempt,
            shard=shard,
            ranks=assignment.ranks,
            bytes=self._layouts[shard.rank].file_bytes,
            kind=self._kind(shard.rank),
            budget=budget,
            mapped=self._numbers(shard.rank),
        )

    def get(self, rank: int, slot: m.Reserved) -> Snapshot:
        """Waits if the slot is not mapped yet."""
        if slot.slot not in self._mapped:
            self._thread.submit(self._map, rank, slot).result()
        return self._mapped[slot.slot][1]

    def reserve(self, shard: m.ShardId, budget: m.Budget) -> m.Reserved:
        """Also unmaps the slots that the agent has freed, or their memory would stay in use."""
        known = [*self._mapped]
        reserved = self._agent.reserve(self._request(shard, budget))
        if freed := [slot for slot in known if slot not in reserved.live]:
            self._thread.submit(self._unmap, freed)
        self._may_ask = not self._is_small  # The snapshot before may have kept the agent from making room.
        return reserved

    def buffer(self, rank: int, path: str | None) -> Snapshot:
        layout = self._layouts[rank]
        snapshot = Snapshot(layout, layout.device, path)
        if snapshot.why_unpinned:
            self._context.link.set_trouble(
                Trouble.SNAPSHOTS_UNPINNED,
                f"Rank {self._context.group.rank} cannot pin its snapshot in host memory "
                f"({snapshot.why_unpinned}), so each save may hold up training for longer. Check the node's "
                "free memory and the container's memlock limit.",
            )
        return snapshot

    def close(self) -> None:
        self._thread.shutdown()
        self._unmap([*self._mapped])

    def _kind(self, rank: int) -> m.Kind:
        return m.Kind.OWN if rank == self._context.group.rank else m.Kind.REPLICA

    def _map_next(self, rank: int, budget: m.Budget) -> bool:
        slot = self._agent.prepare(self._request(m.ShardId(snapshot=m.BASE, rank=rank), budget))
        if slot.path:
            with suppress(OSError, ValueError):  # A smaller plan may have freed it since.
                self._map(rank, slot)
        return bool(slot.path)

    def _map(self, rank: int, slot: m.Reserved) -> None:
        if slot.slot not in self._mapped:
            self._mapped[slot.slot] = rank, self.buffer(rank, slot.path)

    def _unmap(self, slots: list[int]) -> None:
        for slot in slots:
            if mapped := self._mapped.pop(slot, None):
                mapped[1].release()
