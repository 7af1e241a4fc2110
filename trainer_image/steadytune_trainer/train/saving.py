"""What the loop keeps of a step: a snapshot, a checkpoint or nothing. All ranks call every method alike."""

import threading
import time
from contextlib import suppress

from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Health, LoopState
from steadytune_trainer.checkpoint.checkpointer import Checkpointer
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.tiers.handover import RETRY_SECONDS
from steadytune_trainer.tiers.ledger import News
from steadytune_trainer.train.metrics import Metrics
from steadytune_trainer.train.schedule import Schedule
from steadytune_trainer.train.starting_point import StartingPoint
from steadytune_trainer.train.trainer import Trainer

# A snapshot carries the last lines too, so a stop need not wait for a slow volume to take them.
LOG_SECONDS = 1


class Saving:
    def __init__(
        self,
        assignment: Assignment,
        schedule: Schedule,
        trainer: Trainer,
        checkpointer: Checkpointer,
        metrics: Metrics,
        health: Health,
        group: Group,
        link: Link,
    ) -> None:
        self.checkpointer, self._ledger = checkpointer, checkpointer.ledger
        self._spec, self._folder = assignment.launch.spec, assignment.claim.folder
        self._schedule, self._trainer, self._metrics = schedule, trainer, metrics
        self._health, self._group, self._link = health, group, link
        self._save_wanted = self._snapshot_wanted = False
        self._is_queued = False
        """Whether the step that is owed waits only for another write to end."""

    @property
    def newest(self) -> Checkpoint | None:
        """The last checkpoint that was committed while this attempt ran."""
        place = Checkpoint.of if self._spec.checkpoint.enabled else Checkpoint.for_export
        written = self.checkpointer.written
        return place(self._folder, *written.order) if written else None

    def flags(self, step: int) -> list[float]:
        """This rank's, for the step's all-reduce."""
        checkpointer, now, leads = self.checkpointer, time.monotonic(), self._group.is_leader
        if self._ledger.tiers.keeps and checkpointer.pace.is_due(step):
            checkpointer.catch_up()
        news = checkpointer.news()  # First, as whatever has ended sets the time of the next.
        policy, asked = checkpointer.policy, self._link.save_requested
        put_off = self._ledger.tiers.keeps and policy.is_automatic and not checkpointer.pace.can_afford(now)
        save = leads and policy.is_time(now, asked) and (asked or not put_off)
        return [save, leads and checkpointer.pace.is_time(now), *news]

    def learn(self, sums: list[float]) -> None:
        save, snapshot, *news = sums
        self._save_wanted, self._snapshot_wanted = save > 0, snapshot > 0
        self.checkpointer.learn(News(*news))

    def at_start(self, start: StartingPoint, evaluated: bool) -> bool:
        """Makes up for a save that the step resumed from lacks. Returns False if a stop came meanwhile."""
        step, memory, ledger = start.step, start.own and start.own.memory, self._ledger
        unsaved = bool(memory and not memory.saved and not (ledger.writing and ledger.writing.step == step))
        must_keep = self._schedule.must_keep(step)
        lacking = unsaved and (must_keep or self.checkpointer.policy.is_due(step) or not ledger.tiers.keeps)
        if self._spec.checkpoint.enabled and (lacking or start.borrowed or (evaluated and must_keep)):
            return self._save_due_step(step)
        return True

    def after_step(self, step: int) -> bool:
        """Returns False if a stop came while it waited for the previous save."""
        checkpointer, ledger = self.checkpointer, self._ledger
        if checkpointer.policy.is_due(step) or self._schedule.must_keep(step):
            if not self._save_due_step(step):
                return False
        elif ledger.owed and not ledger.writing and (self._is_queued or self._save_wanted):
            self._is_queued = False
            checkpointer.write_owed()
        elif ledger.has_room and self._save_wanted and not ledger.saving:
            self._take(step, save=True)
        if (
            ledger.has_room
            and ledger.tiers.keeps
            and (self._snapshot_wanted or checkpointer.pace.is_due(step))
        ):
            self._take(step, save=False)
        checkpointer.replicate()
        return True

    def at_end(self, step: int, stopping: bool) -> bool:
        """Waits for a failing volume to heal, unless this is a stop that memory can serve."""
        if not self._spec.checkpoint.enabled and (stopping or not self._spec.export.enabled):
            return self._leave(step, stopping, "is not saved")
        while True:
            if stopping and self._keep(step):
                return self._leave(step, stopping, "is kept in memory")
            if self._save_and_wait(step, stopping):
                return self._leave(step, stopping, "is saved")
            if not (self.checkpointer.is_finite or stopping):
                raise FloatingPointError(
                    f"the state after step {step} is not finite. Start from a checkpoint with a lower "
                    "spec.training.learningRate."
                )
            was_stopping, stopping = stopping, stopping or self._stops()
            if stopping and not (self.checkpointer.is_finite and self._spec.checkpoint.enabled):
                return self._leave(step, True, "is not saved")
            if stopping == was_stopping:  # A new stop first tries the memory.
                self._await_volume(step)

    def _await_volume(self, step: int) -> None:
        self._link.enter("saving", f"Waiting for the volume, to save step {step}.")
        self._link.pause(RETRY_SECONDS)

    def _save_due_step(self, step: int) -> bool:
        """Training moves past a step that must be kept only once that is in memory or on the volume.

        Returns False if a stop came meanwhile.
        """
        checkpointer, ledger = self.checkpointer, self._ledger
        if not self._schedule.must_keep(step):
            return self._save_after_previous(step) or not self._stops()
        if not checkpointer.policy.is_due(step) and self._queue(step):
            return True
        while True:
            if self._save_after_previous(step):
                checkpointer.wait_until_taken()
                if ledger.owed or not checkpointer.is_finite or self._await_save_of(step, stopping=False):
                    return True
            if self._stops():
                return False
            self._await_volume(step)

    def _queue(self, step: int) -> bool:
        """Keeps a best step in memory behind the running write, so that a slow volume stalls nobody."""
        ledger = self._ledger
        self._forget_bettered_step()
        self.checkpointer.wait_until_taken()
        if ledger.owed or not (ledger.writing and ledger.tiers.slots > 2):
            return False
        self.checkpointer.make_room()
        self._take(step, save=False, queued=True)
        self.checkpointer.wait_until_taken()
        self._is_queued = ledger.owed is not None
        return self._is_queued

    def _forget_bettered_step(self) -> None:
        if (owed := self._ledger.owed) and not self._schedule.must_keep(owed.step):
            self._ledger.owed = None

    def _stops(self) -> bool:
        return self._group.any(self._link.stop.requested)

    def _take(
        self, step: int, save: bool, waited_seconds: float = 0, blocking: bool = False, queued: bool = False
    ) -> None:
        self._link.save_requested &= not save
        trainer, written = self._trainer, self.checkpointer.written
        state = LoopState(
            precision=trainer.model.precision,
            loss_scale=trainer.loss_scale,
            scores=list(self._schedule.scores),
            health=self._health.model_copy(deep=True),
        )
        metrics = self._metrics.since(written.step if written else 0)
        must_keep = (save or queued) and self._schedule.must_keep(step)
        self.checkpointer.take(step, state, metrics, save, must_keep, waited_seconds, blocking)

    def _keep(self, step: int) -> bool:
        """In memory alone. The agents see to it that it does not go with a pod."""
        checkpointer, ledger = self.checkpointer, self._ledger
        if ledger.tiers.keeps:
            self._link.enter("saving", f"Taking a snapshot of step {step}.")
            checkpointer.wait_until_taken()
            if not (ledger.whole and ledger.whole.step == step):
                checkpointer.make_room()
                self._take(step, save=False)
                checkpointer.wait_until_taken()
        return bool(ledger.whole and ledger.whole.step == step)

    def _await_write(self, activity: str, stopping: bool) -> bool:
        """It gives way to a stop that memory can serve. Returns False then, and if the write is stuck."""
        if self._ledger.writing:
            self._link.enter("saving", activity)
        may_give_way = self._ledger.tiers.keeps and not stopping
        return self.checkpointer.wait_until_written(lambda: may_give_way and self._link.stop.requested)

    def _save_after_previous(self, step: int, blocking: bool = False, stopping: bool = False) -> bool:
        """Returns whether it has begun."""
        began = time.monotonic()
        self._forget_bettered_step()
        if not self._await_write("Waiting for the previous save.", stopping):
            return False
        if self._ledger.owed:
            self.checkpointer.write_owed()
            self._await_write(f"Saving step {self._ledger.owed.step}.", stopping)
        if self._ledger.saving:
            return False
        self.checkpointer.make_room()
        self._take(step, True, time.monotonic() - began, blocking)
        return True

    def _save_and_wait(self, step: int, stopping: bool) -> bool:
        ledger = self._ledger
        if ledger.saving and ledger.saving.step == step:  # By an earlier try, or an earlier attempt.
            if not ledger.writing:
                self.checkpointer.write_owed()
        elif not self._save_after_previous(step, True, stopping):
            return False
        return self._await_save_of(step, stopping)

    def _await_save_of(self, step: int, stopping: bool) -> bool:
        self._await_write(f"Saving step {step}.", stopping)
        return bool(self.checkpointer.written and self.checkpointer.written.step == step)

    def _leave(self, step: int, stopping: bool, fate: str) -> bool:
        syncing = threading.Thread(target=self._sync_log, daemon=True)
        syncing.start()
        syncing.join(LOG_SECONDS if stopping and self._ledger.tiers.keeps else None)
        if self._group.is_leader and stopping:
            saved = fate != "is not saved"
            self._link.event("stop", f"Stopped at step {step}, which {fate}.", step=step, saved=saved)
        # Once one rank says that it has stopped, all are killed. So the event must be out first.
        self._group.sum(0)
        return not stopping

    def _sync_log(self) -> None:
        with suppress(OSError):
            self._metrics.sync()
