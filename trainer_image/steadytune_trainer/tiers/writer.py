"""Writes this node's shards to the volume, for whichever agent commits them. A write needs no worker."""

import io
import logging
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from steadytune.status.snapshots import SnapshotId
from steadytune.store import files
from steadytune.store.attempts import Superseded
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.membership import Membership
from steadytune_trainer.tiers.shard_file import shard_name, write_shard
from steadytune_trainer.tiers.slots import BLOCK_BYTES, Absent, Slots

log = logging.getLogger(__name__)

POLL_SECONDS, GIVE_WAY_SECONDS = 0.5, 0.05


class _Abandoned(Exception):
    pass


@dataclass
class _Write:
    save: str
    receipt: m.Receipt
    advanced_at: float = field(default_factory=time.monotonic)
    abandoned: bool = False
    streamed_xxh3: str | None = None
    streamed: m.Sealed | None = None
    """A stream has no slot to keep this in."""


def _is_settled(receipt: m.Receipt) -> bool:
    return bool(receipt.note or receipt.error or receipt.absent)


class Writer:
    def __init__(self, slots: Slots, membership: Membership, on_damage: Callable[[m.ShardId], None]) -> None:
        self._slots, self._membership, self._on_damage = slots, membership, on_damage
        self._changed = slots.changed
        self._writes: dict[m.ShardId, _Write] = {}

    @property
    def snapshot(self) -> SnapshotId | None:
        """The last that it was asked to write."""
        with self._changed:
            return max((shard.snapshot for shard in self._writes), default=None)

    def write(self, request: m.Write) -> list[m.Receipt]:
        """Begins each write once its shard is there. Answers when there is news, or else with progress."""
        shards = [m.ShardId(snapshot=request.snapshot, rank=rank) for rank in request.shards]

        def settled() -> bool:
            receipts[:] = [self._advance(request.save, shard) for shard in shards]
            return all(each.note for each in receipts) or any(each.error or each.absent for each in receipts)

        receipts: list[m.Receipt] = []
        with self._changed:
            self._changed.wait_for(settled, POLL_SECONDS)
        return receipts

    def abandon(self, request: m.Write) -> list[m.Receipt]:
        """Answers with the writes that have not returned."""
        with self._changed:
            mine = [each for each in self._writes.values() if each.save == request.save]
            for write in mine:
                write.abandoned = True
            self._changed.wait_for(lambda: not any(each.receipt.running for each in mine), POLL_SECONDS)
            return [each.receipt for each in mine if each.receipt.running]

    def abandon_unless(self, wanted: Callable[[SnapshotId], bool]) -> None:
        with self._changed:
            for shard, write in self._writes.items():
                write.abandoned |= not wanted(shard.snapshot)
            self._changed.notify_all()

    def miss(self, request: m.Missed) -> None:
        with self._changed:
            known = self._writes.get(request.shard)
            if known and known.save == request.save and known.receipt.error:
                return
            write = known if known and known.receipt.running else self._record(request.save, request.shard)
            write.save, write.receipt.error = request.save, request.error
            self._changed.notify_all()

    def stream(self, request: m.Stream, body: io.BufferedIOBase) -> None:
        def blocks() -> Iterator[memoryview]:
            buffer = memoryview(mmap.mmap(-1, BLOCK_BYTES))
            for start in range(0, request.bytes, BLOCK_BYTES):
                block = buffer[: min(BLOCK_BYTES, request.bytes - start)]
                with suppress(OSError):
                    if body.readinto(block) == len(block):
                        yield block
                        continue
                raise _Abandoned  # The worker says why, unless it is dead.

        with self._changed:
            write = self._record(request.save, request.shard, running=True)
        with self._outcome(write):
            path = self._path(request.shard, request.ranks)
            write.streamed_xxh3 = self._write(write, path, blocks(), request.bytes)
        if not write.streamed_xxh3:
            raise Absent("The shard was not written.")

    def seal_stream(self, sealed: m.Sealed) -> bool:
        """False if the shard did not come as a stream."""
        with self._changed:
            write = self._writes.get(sealed.note.shard)
            if not (write and write.streamed_xxh3 and not write.streamed):
                return False
            write.receipt.note = sealed.note.model_copy(update={"xxh3": write.streamed_xxh3})
            write.streamed = sealed
            self._changed.notify_all()
            return True

    def streamed(self, shard: m.ShardId) -> m.Sealed | None:
        write = self._writes.get(shard)
        return write.streamed if write else None

    def _advance(self, save: str, shard: m.ShardId) -> m.Receipt:
        membership, write = self._membership, self._writes.get(shard)
        if write and write.receipt.running and not write.abandoned:
            write.save = save  # Its first committer may have left.
        known = write and write.save == save and _is_settled(write.receipt)
        if not (known or (write and write.receipt.running)):
            if write and write.save == save and write.abandoned:
                return m.Receipt(rank=shard.rank, absent=True)
            if self._slots.find(shard):
                write = self._start(save, shard, write)
            elif not (membership.running and shard.snapshot.attempt == membership.attempt):
                return m.Receipt(rank=shard.rank, absent=True)
            elif not (write and write.save == save):
                write = self._record(save, shard)
        assert write
        return write.receipt.model_copy(update={"idle_seconds": time.monotonic() - write.advanced_at})

    def _record(self, save: str, shard: m.ShardId, running: bool = False) -> _Write:
        """Only the writes of one snapshot are remembered, and those that have not returned."""
        self._writes = {
            other: write
            for other, write in self._writes.items()
            if other.snapshot.order >= shard.snapshot.order or write.receipt.running
        }
        write = self._writes[shard] = _Write(save, m.Receipt(rank=shard.rank, running=running))
        return write

    def _start(self, save: str, shard: m.ShardId, earlier: _Write | None) -> _Write:
        held, write = ExitStack(), self._record(save, shard, running=True)
        slot = held.enter_context(self._slots.using(shard))
        done = earlier.receipt if earlier and earlier.receipt.note and not earlier.abandoned else None
        assert slot.sealed
        note = slot.sealed.note

        def run() -> None:
            with self._outcome(write), held:
                path = self._path(shard, note.ranks)
                if done and path.exists():  # For a committer that has left.
                    write.receipt.write_seconds = done.write_seconds
                elif self._write(write, path, slot.blocks(), note.bytes) != note.xxh3:
                    self._on_damage(shard)
                    write.receipt.absent = True
                    return
                write.receipt.note, write.receipt.fraction = note, 1

        threading.Thread(target=run, name="write", daemon=True).start()
        return write

    def _path(self, shard: m.ShardId, ranks: int) -> Path:
        return self._membership.place_of(shard.snapshot).path / shard_name(shard.rank, ranks)

    def _write(self, write: _Write, path: Path, blocks: Iterator[memoryview], size: int) -> str:
        def on_progress(written: int) -> None:
            write.advanced_at, write.receipt.fraction = time.monotonic(), written / size
            while self._membership.is_starting and not write.abandoned:
                time.sleep(GIVE_WAY_SECONDS)
                write.advanced_at = time.monotonic()
            if write.abandoned:
                raise _Abandoned

        began = time.monotonic()
        self._membership.claim.check()
        on_progress(0)
        xxh3 = write_shard(path, blocks, on_progress).xxh3
        write.receipt.write_seconds = time.monotonic() - began
        return xxh3

    @contextmanager
    def _outcome(self, write: _Write) -> Iterator[None]:
        receipt = write.receipt
        try:
            yield
        except OSError as error:
            receipt.error = receipt.error or f"Rank {receipt.rank}: {files.explain(error)}"
        except Superseded as error:
            receipt.error, receipt.superseded = str(error), error.number
        except _Abandoned:
            pass
        except Exception as error:  # A bug must not end the saves unseen.
            log.exception("The write of shard %d has failed.", receipt.rank)
            receipt.error = f"Rank {receipt.rank}: {type(error).__name__}: {error}"
        finally:
            with self._changed:
                receipt.running = False
                self._changed.notify_all()
