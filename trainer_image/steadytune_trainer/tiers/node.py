"""One agent's part in the tiers. Its methods are the peer routes, and any thread may call them."""

import io
import os
import threading
import time

import xxhash

from steadytune.events import Event, EventType
from steadytune.store.folder import RunFolder
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Unreachable
from steadytune_trainer.tiers.commit import Commit, OnEvent
from steadytune_trainer.tiers.membership import Membership
from steadytune_trainer.tiers.shard_file import hash_of
from steadytune_trainer.tiers.slots import Absent, Slots
from steadytune_trainer.tiers.store import Store
from steadytune_trainer.tiers.writer import POLL_SECONDS, Writer

# Small enough to be hashed and stored while it is in the CPU's cache.
PIECE_BYTES = 512 << 10


class Node:
    def __init__(self, folder: RunFolder, index: int, on_event: OnEvent) -> None:
        self.membership, self.slots, self.store = Membership(folder, index), Slots(), Store()
        self.writer = Writer(self.slots, self.membership, self._discard)
        self._on_event = on_event
        self._commit: Commit | None = None
        self._committing = threading.Lock()

    def begin(self, request: m.Begin) -> None:
        """A write that the attempt does not know of would hold slots that it counts on."""
        self._check_attempt(request.attempt)
        self.membership.begin(request.peers)
        if (commit := self._commit) and commit.request.snapshot != request.writing:
            commit.give_up()
        self.writer.abandon_unless(lambda snapshot: snapshot == request.writing)
        self.slots.begin(request)

    def end_attempt(self) -> None:
        """The workers are gone. What they did not mean to keep goes with them."""
        if not self.membership.running:
            return
        self.membership.running = False
        if (commit := self._commit) and not commit.request.kept:
            commit.give_up()
        for copy in self.slots.copies():
            if not copy.note.kept:
                self.slots.forget(copy.note.shard)
        self.writer.abandon_unless(lambda _: True)  # It wakes those who wait for a shard.

    def inventory(self) -> m.Inventory:
        inventory = m.Inventory(copies=self.slots.copies(), leaving=self.membership.leaving)
        if commit := self._commit:
            snapshot = commit.request.snapshot
            inventory.saved = snapshot if commit.state.checkpoint else None
            inventory.committing = snapshot if commit.may_publish else None
            inventory.removing = snapshot if commit.is_removing else None
        return inventory

    def reserve(self, request: m.Reserve) -> m.Reserved:
        self._check_attempt(request.attempt)
        if request.handover and self.membership.leaving:
            raise Absent("This node is leaving too.")
        return self.slots.reserve(request)

    def prepare(self, request: m.Reserve) -> m.Reserved:
        self._check_attempt(request.attempt)
        return self.slots.prepare(request)

    def seal(self, sealed: m.Sealed) -> None:
        if not self.writer.seal_stream(sealed):
            self.slots.seal(sealed)

    def describe(self, shard: m.ShardId) -> m.Sealed:
        slot = self.slots.find(shard)
        if sealed := (slot and slot.sealed) or self.writer.streamed(shard):
            return sealed
        raise Absent(f"The snapshot of step {shard.snapshot.step} is not there.")

    def is_intact(self, shard: m.ShardId) -> bool:
        """A shard that does not match its hash is forgotten."""
        with self.slots.using(shard) as slot:
            if self.describe(shard).note.xxh3 == hash_of(slot.blocks()):
                return True
        self.slots.forget(shard)
        return False

    def send(self, request: m.Send) -> m.Sent:
        peers = self.membership.peers
        if max(request.nodes, default=0) >= len(peers):
            raise Absent("There is no such node.")
        results = [self.replicate(request.shard, peers[node], request.budget) for node in request.nodes]
        return m.Sent(
            error=next((each.error for each in results if each.error), None),
            short=any(each.short for each in results),
            cpu_seconds=sum(each.cpu_seconds for each in results),
        )

    def replicate(self, shard: m.ShardId, to: m.Address, budget: m.Budget, handover: bool = False) -> m.Sent:
        peer, began = self.membership.peer(to), time.thread_time()
        try:
            with self.slots.using(shard) as slot:
                note = (sealed := self.describe(shard)).note
                reserved = peer.reserve(
                    m.Reserve(
                        attempt=self.membership.attempt,
                        shard=shard,
                        ranks=note.ranks,
                        bytes=note.bytes,
                        kind=m.Kind.REPLICA,
                        budget=budget,
                        handover=handover,
                    )
                )
                if reserved.path is None:
                    error = None if reserved.held else f"The agent at {to} has no free slot."
                    return m.Sent(error=error, short=reserved.short)
                sent = peer.fill(note, slot)
            if not sent.error:
                peer.seal(sealed)
            elif not self.is_intact(shard):
                self._discard(shard)
        except (Unreachable, Absent) as error:
            return m.Sent(error=str(error))
        cpu_seconds = sent.cpu_seconds + time.thread_time() - began
        return m.Sent(error=sent.error, short=reserved.short, cpu_seconds=cpu_seconds)

    def fill(self, note: m.Note, body: io.BufferedIOBase) -> m.Sent:
        began, hasher, buffer = time.thread_time(), xxhash.xxh3_64(), memoryview(bytearray(PIECE_BYTES))
        with self.slots.using(note.shard, sealed=False) as slot:
            if slot.bytes != note.bytes:
                raise Absent("The slot has another size.")
            used_before = os.fstat(slot.descriptor).st_blocks > 0  # Getting its pages costs only once.
            for start in range(0, note.bytes, PIECE_BYTES):
                piece = buffer[: min(PIECE_BYTES, note.bytes - start)]
                if body.readinto(piece) != len(piece):
                    raise ConnectionAbortedError
                hasher.update(piece)
                os.pwrite(slot.descriptor, piece, start)
        error = None if hasher.hexdigest() == note.xxh3 else "The replica does not match its hash."
        return m.Sent(error=error, cpu_seconds=time.thread_time() - began if used_before else 0)

    def save(self, request: m.Save) -> m.SaveState:
        """One at a time. Whoever asks for a snapshot that is being saved joins that save."""
        with self._committing:
            commit = self._commit
            failed = commit and commit.state.over and not commit.state.checkpoint
            same = commit and commit.request.snapshot == request.snapshot
            ours = commit and same and (commit.request.save == request.save or not failed)
            if commit is None or (not ours and commit.state.over):
                commit = self._commit = Commit(request, self.membership, self._on_event)
                commit.start()
                ours = True
        state = commit.wait(POLL_SECONDS)
        return state if ours else m.SaveState(stuck=state.stuck, error=state.error if state.stuck else None)

    def _check_attempt(self, attempt: int) -> None:
        if attempt < self.membership.attempt:
            raise Absent(f"Attempt {attempt} is over.")

    def _discard(self, shard: m.ShardId) -> None:
        self.slots.forget(shard)
        self._on_event(damage_event(shard, self.membership.index, m.MISMATCH), None)


def damage_event(shard: m.ShardId, node: int, damage: str) -> Event:
    step = shard.snapshot.step
    message = (
        f"Shard {shard.rank} of step {step} in the memory of node {node} is damaged and is skipped: {damage}."
    )
    return Event.now(EventType.DAMAGED, message, step=step, tier="memory")
