"""Runs one rank's saves beside training. It uses no collective, so a slow volume stalls no other rank.

State does not change from the end of one optimizer step to the start of the next. So `save` returns at
once, and a thread copies, writes and posts a receipt while the next forward and backward pass run.
"""

import queue
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import LoopState
from steadytune.store.record import RunRecord
from steadytune.units import seconds
from steadytune_trainer.checkpoint.commit import Committer, Receipt, receipt_key
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.save import Save
from steadytune_trainer.checkpoint.snapshot import ShardLayout
from steadytune_trainer.checkpoint.writer import ShardWriter
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment


class Checkpointer:
    def __init__(
        self,
        assignment: Assignment,
        record: RunRecord,
        layout: ShardLayout,
        store: dist.Store,
        policy: SavePolicy,
        before_commit: Callable[[], None],
        link: Link,
    ) -> None:
        self._assignment, self._link = assignment, link
        self._spec, self._device = assignment.launch.spec, layout.device
        # A connection of its own, as the main thread's may be in use.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._writer = ShardWriter(assignment, layout, link)
        self._committer = Committer(
            assignment, record, layout.tensors, self._store, policy, before_commit, link
        )
        self._save: Save | None = None
        self._fatal: BaseException | None = None
        # One thread for all saves: to start one, training would have to wait until it runs.
        self._saves: queue.SimpleQueue[Save] = queue.SimpleQueue()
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
        self._save = Save(serial, checkpoint, loop, began, waited_seconds, blocking, state_ready)
        self._saves.put(self._save)
        self._save.blocked_seconds += time.monotonic() - began

    def wait_for_snapshot(self) -> None:
        """Call this before the state changes. A save that is stuck is given up, and reads no more of it."""
        if self._save is None:
            return
        if not self._save.released.is_set():
            self._save.wanted_at = time.monotonic()
            self._link.enter("saving")
            self._wait(self._save, self._save.released)
        self._save.lease.end()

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
            self._give_up(save, f"The volume has not answered rank {self._assignment.rank} for {timeout}.")
        return True

    def _give_up(self, save: Save, message: str) -> None:
        self._post(save, Receipt(error=message, stuck=True))
        save.given_up = True
        if self._assignment.rank == 0:
            self._committer.report_failure(save.checkpoint, message)

    def _wait(self, save: Save, event: threading.Event) -> bool:
        while self.is_busy() and not save.given_up and not event.wait(0.05):
            if save.advanced_at:  # This wait has a deadline of its own, so it is no hang.
                self._link.tick()
        self.is_busy()
        return event.is_set()

    def _serve(self) -> None:
        while True:
            self._run(self._saves.get())

    def _run(self, save: Save) -> None:
        try:
            self._link.show_save(save.checkpoint.step)
            self._post(save, self._writer.write(save))
            if self._assignment.rank == 0:
                self._committer.conclude(save)
        except BaseException as error:  # Superseded, a lost store or a bug: the main thread reports it.
            self._fatal = error
        finally:
            self._link.show_save(None)
            save.done.set()

    def _post(self, save: Save, receipt: Receipt) -> None:
        """Only the first counts, so a write that returns late cannot take back the word that it failed."""
        if save.receipt_posted.acquire(blocking=False):
            self._store.set(receipt_key(save.serial, self._assignment.rank), receipt.model_dump_json())
