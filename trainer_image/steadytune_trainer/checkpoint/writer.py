"""One rank's part of a save: it takes the snapshot and writes the shard."""

import time

from steadytune.status import SaveTimings, Trouble
from steadytune.store import files
from steadytune.store.checkpoints import SHARD_SUFFIX
from steadytune.units import show_bytes
from steadytune_trainer.checkpoint.commit import Receipt
from steadytune_trainer.checkpoint.save import GivenUp, Save
from steadytune_trainer.checkpoint.shard import write_shard
from steadytune_trainer.checkpoint.snapshot import NotFinite, ShardLayout, Snapshot
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment

# The snapshots of all ranks on a host may take this much of its free memory.
MEMORY_SHARE = 0.8


class ShardWriter:
    def __init__(self, assignment: Assignment, layout: ShardLayout, link: Link) -> None:
        self._assignment, self._layout, self._link = assignment, layout, link
        self._snapshot: Snapshot | None = None

    def write(self, save: Save) -> Receipt:
        snapshot = self._snapshot = self._snapshot or self._allocate()
        try:
            self._take_snapshot(save, snapshot)
            return self._write_shard(save, snapshot)
        except OSError as error:
            return Receipt(error=f"Rank {self._assignment.rank}: {files.explain(error)}")
        except NotFinite as error:
            return Receipt(error=str(error))
        except GivenUp:
            return Receipt(error=f"Rank {self._assignment.rank} has given it up.")
        finally:
            save.release()

    def _take_snapshot(self, save: Save, snapshot: Snapshot) -> None:
        if save.state_ready:
            save.state_ready.synchronize()
        snapshot.take(save.lease)
        if snapshot.whole:
            save.release()
        save.advance()

    def _write_shard(self, save: Save, snapshot: Snapshot) -> Receipt:
        def on_progress(written: int) -> None:
            save.advance()
            save.check_wanted()
            self._link.show_save(save.checkpoint.step, written / self._layout.file_bytes)

        assignment, began = self._assignment, time.monotonic()
        assignment.claim.check()
        path = save.checkpoint.path / f"shard-{assignment.rank:05}-of-{assignment.ranks:05}{SHARD_SUFFIX}"
        shard = write_shard(path, snapshot.blocks(save.lease), on_progress)
        save.release()
        timings = SaveTimings(blocked_seconds=save.blocked_seconds, write_seconds=time.monotonic() - began)
        return Receipt(shard=shard, items=self._layout.items, timings=timings)

    def _allocate(self) -> Snapshot:
        """At the first save, when training has taken the memory that it needs."""
        needed, free = self._layout.file_bytes * self._assignment.ranks_on_host, memory.available_bytes()
        whole = needed <= MEMORY_SHARE * free
        if not whole:
            self._link.set_trouble(
                Trouble.SAVES_BLOCK,
                f"Snapshots need {show_bytes(needed)} of host memory on each node and {show_bytes(free)} is "
                "free, so training waits for each save. Raise spec.resources.limits.memory.",
            )
        snapshot = Snapshot(self._layout, self._layout.device, whole)
        if snapshot.why_unpinned:
            self._link.set_trouble(
                Trouble.SNAPSHOTS_UNPINNED,
                f"Rank {self._assignment.rank} cannot pin its snapshot in host memory "
                f"({snapshot.why_unpinned}), so each save may hold up training for longer. Check the node's "
                "free memory and the container's memlock limit.",
            )
        return snapshot
