"""One rank's saves. No collective runs here, so a slow or failing volume cannot stall the other ranks.

State does not change from the end of one optimizer step to the start of the next. So `save` returns at
once, and a thread copies, writes and posts a receipt while the next forward and backward pass run.
"""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from steadytune.status import SaveTimings, Trouble
from steadytune.store import files
from steadytune.store.checkpoints import SHARD_SUFFIX, Checkpoint
from steadytune.store.manifest import LoopState
from steadytune.store.record import RunRecord
from steadytune.units import seconds, show_bytes
from steadytune_trainer import memory
from steadytune_trainer.checkpoint.commit import Committer, Receipt, receipt_key
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.shard import write_shard
from steadytune_trainer.checkpoint.snapshot import Layout, NotFinite, Snapshot
from steadytune_trainer.link import Link
from steadytune_trainer.wire import Assignment

# The snapshots of all ranks on a host may take this much of its free memory.
MEMORY_SHARE = 0.8


@dataclass
class _Save:
    serial: int
    checkpoint: Checkpoint
    loop: LoopState
    began: float
    blocked_seconds: float
    blocking: bool
    """Training waits for all of it."""
    state_ready: "torch.cuda.Event | None"
    wanted_at: float | None = None
    """Since when the optimizer has been waiting for the snapshot."""
    advanced_at: float | None = field(default_factory=time.monotonic)
    """The writer's last progress. None while it waits for other ranks, which watch their own."""
    given_up: bool = False
    released: threading.Event = field(default_factory=threading.Event)
    """The state may change again."""
    done: threading.Event = field(default_factory=threading.Event)

    def advance(self, watched: bool = True) -> None:
        self.advanced_at = time.monotonic() if watched else None


class Saver:
    def __init__(
        self,
        assignment: Assignment,
        record: RunRecord,
        layout: Layout,
        store: dist.Store,
        policy: SavePolicy,
        before_commit: Callable[[], None],
        link: Link,
    ) -> None:
        self._assignment, self._link = assignment, link
        self._spec = assignment.launch.spec
        self._device, self._layout = layout.device, layout
        self._snapshot: Snapshot | None = None
        # A connection of its own, as the main thread's may be in use.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._committer = Committer(
            assignment, record, layout.tensors, self._store, policy, before_commit, link
        )
        self._save: _Save | None = None
        self._fatal: BaseException | None = None
        # One thread for all saves: to start one, training would have to wait until it runs.
        self._saves: queue.SimpleQueue[_Save] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="save", daemon=True).start()

    @property
    def committed(self) -> Checkpoint | None:
        """This attempt's newest checkpoint. Only the leader knows it."""
        return self._committer.newest

    def save(self, step: int, loop: LoopState, waited_seconds: float = 0, blocking: bool = False) -> None:
        """All ranks call this at the same step, and only when none is busy."""
        began, claim = time.monotonic(), self._assignment.claim
        place = Checkpoint.of if self._spec.checkpoint.enabled else Checkpoint.for_export
        checkpoint = place(claim.folder, claim.number, step)
        state_ready = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        serial = self._save.serial + 1 if self._save else 0
        self._save = _Save(serial, checkpoint, loop, began, waited_seconds, blocking, state_ready)
        self._saves.put(self._save)
        self._save.blocked_seconds += time.monotonic() - began

    def wait_for_snapshot(self) -> None:
        """Call this before the state changes."""
        if self._save and not self._save.released.is_set():
            self._save.wanted_at = time.monotonic()
            self._link.enter("saving")
            self._wait(self._save, self._save.released)

    def wait_until_idle(self) -> bool:
        """Returns False if the writer is stuck."""
        return self._save is None or self._wait(self._save, self._save.done)

    def is_busy(self) -> bool:
        if self._fatal:
            raise self._fatal
        save = self._save
        if save is None or save.done.is_set():
            return False
        timeout, advanced_at = self._spec.recovery.hang_timeout, save.advanced_at
        if not save.given_up and advanced_at and time.monotonic() - advanced_at > seconds(timeout):
            save.given_up = True
            message = f"The volume has not answered rank {self._assignment.rank} for {timeout}."
            self._post(save, Receipt(error=message, stuck=True))
            if self._assignment.rank == 0:
                self._committer.report_failure(save.checkpoint, message)
        return True

    def _wait(self, save: _Save, event: threading.Event) -> bool:
        while self.is_busy() and not save.given_up and not event.wait(0.05):
            if save.advanced_at:  # This wait has a deadline of its own, so it is no hang.
                self._link.tick()
        self.is_busy()
        return event.is_set()

    def _serve(self) -> None:
        while True:
            self._run(self._saves.get())

    def _run(self, save: _Save) -> None:
        try:
            self._show(save.checkpoint.step, 0)
            self._post(save, self._write(save))
            if self._assignment.rank == 0:
                self._committer.conclude(
                    save.serial, save.checkpoint, save.began, save.blocking, save.loop, save.advance
                )
        except BaseException as error:  # Superseded, a lost store or a bug: the main thread reports it.
            self._fatal = error
        finally:
            self._show(None, 0)
            save.done.set()

    def _write(self, save: _Save) -> Receipt:
        rank, ranks = self._assignment.rank, self._assignment.ranks

        def on_progress(written: int) -> None:
            save.advance()
            self._show(save.checkpoint.step, written / self._layout.file_bytes)

        snapshot = self._snapshot = self._snapshot or self._allocate()
        if save.state_ready:
            save.state_ready.synchronize()
        snapshot.take()
        if snapshot.whole:
            self._release(save)
        save.advance()
        began = time.monotonic()
        try:
            self._assignment.claim.check()
            path = save.checkpoint.path / f"shard-{rank:05}-of-{ranks:05}{SHARD_SUFFIX}"
            shard = write_shard(path, snapshot.blocks(), on_progress)
        except OSError as error:
            return Receipt(error=f"Rank {rank}: {files.explain(error)}")
        except NotFinite as error:
            return Receipt(error=str(error))
        finally:
            self._release(save)
        timings = SaveTimings(blocked_seconds=save.blocked_seconds, write_seconds=time.monotonic() - began)
        return Receipt(shard=shard, items=self._layout.items, timings=timings)

    def _release(self, save: _Save) -> None:
        if save.wanted_at and not save.released.is_set():
            save.blocked_seconds += time.monotonic() - save.wanted_at
        save.released.set()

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
        snapshot = Snapshot(self._layout, self._device, whole)
        if snapshot.why_unpinned:
            self._link.set_trouble(
                Trouble.SNAPSHOTS_UNPINNED,
                f"Rank {self._assignment.rank} cannot pin its snapshot in host memory "
                f"({snapshot.why_unpinned}), so each save may hold up training for longer. Check the node's "
                "free memory and the container's memlock limit.",
            )
        return snapshot

    def _post(self, save: _Save, receipt: Receipt) -> None:
        self._store.set(receipt_key(save.serial, self._assignment.rank), receipt.model_dump_json())

    def _show(self, step: int | None, fraction: float) -> None:
        if progress := self._link.heartbeat.progress:
            progress.saving_step, progress.saved_fraction = step, fraction
