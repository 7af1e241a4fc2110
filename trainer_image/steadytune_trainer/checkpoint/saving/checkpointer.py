"""Decides what is kept of each step: a snapshot, a checkpoint or nothing.

It knows a `State` and the agents, and nothing of models or data. All ranks call every method alike:

    checkpointer.begin(step)
    for each step:
        ...                                  # The forward and the backward pass.
        checkpointer.before_update()
        ...                                  # The optimizer's step.
        checkpointer.learn(sum over all ranks of checkpointer.flags(step))
        checkpointer.step_done(step)
    checkpointer.close(step)
"""

import os
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum

import torch

from steadytune.events import EventType
from steadytune.protocol import WorkerPhase
from steadytune.spec import JobSpec
from steadytune.status.checkpoints import SaveTimings
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Manifest
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.checkpoint.saving.policy import (
    Failures,
    Policies,
    ReplicaPolicy,
    SavePolicy,
    SnapshotPolicy,
)
from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout
from steadytune_trainer.checkpoint.saving.transfers import Transfers
from steadytune_trainer.checkpoint.state import State, StepLog
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.tiers.handover import RETRY_SECONDS
from steadytune_trainer.tiers.ledger import Ledger, RankFlags
from steadytune_trainer.tiers.messages import Contents
from steadytune_trainer.tiers.plan import Tiers

# A snapshot carries the last lines too, so a stop need not wait for a slow volume to take them.
LOG_SECONDS = 1


class _Fate(StrEnum):
    """Of the last step."""

    SAVED = "is saved"
    IN_MEMORY = "is kept in memory"
    NOT_SAVED = "is not saved"


class Checkpointer:
    def __init__(
        self,
        context: CommonContext,
        agents: Agents,
        state: State,
        log: StepLog,
        *,
        tiers: Tiers,
        origin: Origin | None,
        step: int,
        steps_per_epoch: int,
        is_patient: bool = False,
    ) -> None:
        """The attempt begins at `step`, from the run's own `origin` if it has one.

        If it `is_patient`, a snapshot that the spec asks for waits while its slot is mapped, and for up to a
        step's time while a send holds the last one.
        """
        self._context, self._link, self._group = context, context.link, context.group
        self._state, self._log, self._origin = state, log, origin
        self._is_enabled, self._is_patient = context.spec.checkpoint.enabled, is_patient
        ledger = self.ledger = _first_ledger(context, state, tiers, origin)
        agents.begin(tiers, origin.snapshot if origin else None, ledger.writing)
        self._group.barrier()
        policies = self.policies = _policies(context, origin, step, steps_per_epoch)
        self._replica_ranks = agents.ranks_with_our_slices(tiers.replicas) if state.is_on_every_node else []
        self.transfers = Transfers(context, agents, ledger, self._layouts(), policies)
        self._draft = Manifest(
            step=step,
            attempt=context.assignment.attempt,
            time=datetime.now(UTC),
            recipe=state.fingerprint,
            ranks=self._group.size,
            threads=torch.get_num_threads(),
            timings=SaveTimings(),
            files=[],
            tensors=self.transfers.layout.tensors,
        )
        is_paced = self._group.device.type == "cuda" and not context.spec.checkpoint.memory.every_steps
        self._paces_replicas = is_paced and not state.is_on_every_node
        self._save_wanted = self._snapshot_wanted = self._replica_wanted = self._has_slots = False
        self._is_queued = False
        """Whether the step that must be saved waits only for another write to end."""

    @property
    def newest(self) -> Checkpoint | None:
        """The last checkpoint that was committed while this attempt ran."""
        place, written = Checkpoint.of if self._is_enabled else Checkpoint.for_export, self.transfers.written
        return place(self._context.claim.folder, *written.order) if written else None

    def begin(self, step: int, *, needs_save: bool) -> bool:
        """Makes up for a save that the step resumed from lacks. Returns False if a stop came meanwhile."""
        origin, writing = self._origin, self.ledger.writing
        is_unsaved = origin and not origin.saved and not (writing and writing.step == step)
        is_due = (
            self._state.must_keep(step) or self.policies.saves.is_due(step) or not self.ledger.tiers.keeps
        )
        if self._is_enabled and (needs_save or (is_unsaved and is_due)):
            return self._save_due_step(step)
        return True

    def before_update(self) -> None:
        """Waits until the last snapshot has copied the state."""
        self.transfers.wait_for_copy()

    def flags(self, step: int, seconds: float, work: float) -> list[float]:
        """Returns this rank's, for the step's all-reduce. The step has taken `seconds` for so much `work`."""
        (saves, snapshots, replicas), now, ledger = self.policies, time.monotonic(), self.ledger
        replicas.step(seconds, work, sending=ledger.sending is not None)
        if ledger.tiers.keeps and snapshots.is_due(step):
            self.transfers.catch_up(patience=seconds if self._is_patient else 0)
        flags = self.transfers.flags()  # First, as whatever has ended sets the time of the next.
        is_unmapped = self._is_enabled and not self.transfers.has_mapped_slot()
        if not self._group.is_leader:
            return [0, 0, 0, is_unmapped, *flags]
        asked = self._link.save_requested
        is_put_off = ledger.tiers.keeps and saves.is_automatic and not snapshots.can_afford(now)
        save = saves.is_time(now, asked) and (asked or not is_put_off)
        replica = not self._paces_replicas or replicas.is_time(now)
        return [save, snapshots.is_time(now), replica, is_unmapped, *flags]

    def learn(self, sums: list[float]) -> None:
        """Takes the sums of all ranks' `flags`."""
        save, snapshot, replica, unmapped, *flags = sums
        self._save_wanted, self._snapshot_wanted, self._replica_wanted = save > 0, snapshot > 0, replica > 0
        self._has_slots = not unmapped
        self.transfers.learn(RankFlags(*flags))

    def step_done(self, step: int) -> bool:
        """Returns False if a stop came while it waited for the previous save."""
        ledger = self.ledger
        if self.policies.saves.is_due(step) or self._state.must_keep(step):
            if not self._save_due_step(step):
                return False
        elif ledger.must_save and not ledger.writing and (self._is_queued or self._save_wanted):
            self._is_queued = False
            self.transfers.write_must_save()
        elif self._has_slots and ledger.has_room and self._save_wanted and not ledger.saving:
            self._take(step, save=True)
        is_due = self.policies.snapshots.is_due(step)
        has_slots = self._has_slots or (is_due and self._is_patient)
        if (is_due or self._snapshot_wanted) and has_slots and ledger.has_room and ledger.tiers.keeps:
            self._take(step, save=False)
        if self._replica_wanted or ledger.saving:
            self.transfers.replicate()
        return True

    def wait_until_written(self) -> None:
        self.transfers.wait_until_written(lambda: False)

    def close(self, step: int, *, stopping: bool, is_needed: bool) -> bool:
        """Keeps the last step, and returns False if this is a stop or has become one.

        It waits for a failing volume to heal, unless memory can serve a stop. `is_needed` says that the
        caller will read the step from the volume, even in a run without checkpoints.
        """
        if not self._is_enabled and (stopping or not is_needed):
            return self._leave(step, _Fate.NOT_SAVED, stopping=stopping)
        while True:
            if stopping and self.keep_in_memory(step):
                return self._leave(step, _Fate.IN_MEMORY, stopping=True)
            if self._save_and_wait(step, stopping=stopping):
                return self._leave(step, _Fate.SAVED, stopping=stopping)
            if not (self.transfers.is_finite or stopping):
                rate = "spec.training.learningRate" if isinstance(self._context.spec, JobSpec) else "rate"
                raise FloatingPointError(
                    f"the state after step {step} is not finite. Start from a checkpoint with a lower {rate}."
                )
            was_stopping, stopping = stopping, stopping or self._stops()
            if stopping and not (self.transfers.is_finite and self._is_enabled):
                return self._leave(step, _Fate.NOT_SAVED, stopping=True)
            if stopping == was_stopping:  # A new stop first tries the memory.
                self._await_volume(step)

    def keep_in_memory(self, step: int) -> bool:
        """Returns whether every rank has a snapshot of it. The agents see that it does not go with a pod."""
        transfers, ledger = self.transfers, self.ledger
        if ledger.tiers.keeps:
            self._link.enter(WorkerPhase.SAVING, f"Taking a snapshot of step {step}.")
            transfers.wait_until_taken()
            if not (ledger.whole and ledger.whole.step == step):
                transfers.make_room()
                self._take(step, save=False)
                transfers.wait_until_taken()
        return bool(ledger.whole and ledger.whole.step == step)

    def _save_due_step(self, step: int) -> bool:
        """Training moves past a step that must be kept only once that is in memory or on the volume.

        Returns False if a stop came meanwhile.
        """
        transfers, ledger = self.transfers, self.ledger
        if not self._state.must_keep(step):
            return self._save_after_previous(step) or not self._stops()
        if not self.policies.saves.is_due(step) and self._queue(step):
            return True
        while True:
            if self._save_after_previous(step):
                transfers.wait_until_taken()
                if ledger.must_save or not transfers.is_finite or self._await_save_of(step, stopping=False):
                    return True
            if self._stops():
                return False
            self._await_volume(step)

    def _queue(self, step: int) -> bool:
        """Keeps a best step in memory behind the running write, so that a slow volume stalls nobody."""
        ledger = self.ledger
        self._forget_bettered_step()
        self.transfers.wait_until_taken()
        if ledger.must_save or not (ledger.writing and ledger.tiers.slots > 2):
            return False
        self.transfers.make_room()
        self._take(step, save=False, must_keep=True)
        self.transfers.wait_until_taken()
        self._is_queued = ledger.must_save is not None
        return self._is_queued

    def _forget_bettered_step(self) -> None:
        if self.ledger.must_save and not self._state.must_keep(self.ledger.must_save.step):
            self.ledger.must_save = None

    def _layouts(self) -> dict[int, ShardLayout]:
        state, ranks = self._state, [self._group.rank, *self._replica_ranks]
        return {rank: ShardLayout(state.tensors, state.saved_by(rank)) for rank in ranks}

    def _take(
        self,
        step: int,
        *,
        save: bool,
        must_keep: bool = False,
        waited_seconds: float = 0,
        blocking: bool = False,
    ) -> None:
        began = time.monotonic()
        if self._state.refresh():
            self.transfers.lay_out(self._layouts())
            self._draft.tensors = self.transfers.layout.tensors
        waited_seconds += time.monotonic() - began
        self.transfers.take(
            self._contents(step),
            save=save,
            must_keep=must_keep,
            waited_seconds=waited_seconds,
            blocking=blocking,
        )

    def _contents(self, step: int) -> Contents:
        written = self.transfers.written
        facts = {"step": step, "loop": self._state.document(), "log": self._log.mark()}
        lines = self._log.since(written.step if written else -1)  # An evaluation at the start is of step 0.
        return Contents(manifest=self._draft.model_copy(update=facts), metrics=lines)

    def _save_after_previous(self, step: int, *, blocking: bool = False, stopping: bool = False) -> bool:
        """Returns whether the save has begun."""
        began = time.monotonic()
        self._forget_bettered_step()
        if not self._await_write("Waiting for the previous save.", stopping=stopping):
            return False
        if self.ledger.must_save:
            self.transfers.write_must_save()
            self._await_write(f"Saving step {self.ledger.must_save.step}.", stopping=stopping)
        if self.ledger.saving:
            return False
        self.transfers.make_room()
        must_keep, waited = self._state.must_keep(step), time.monotonic() - began
        self._take(step, save=True, must_keep=must_keep, waited_seconds=waited, blocking=blocking)
        return True

    def _save_and_wait(self, step: int, *, stopping: bool) -> bool:
        ledger = self.ledger
        if ledger.saving and ledger.saving.step == step:  # By an earlier try, or an earlier attempt.
            if not ledger.writing:
                self.transfers.write_must_save()
        elif not self._save_after_previous(step, blocking=True, stopping=stopping):
            return False
        return self._await_save_of(step, stopping=stopping)

    def _await_save_of(self, step: int, *, stopping: bool) -> bool:
        self._await_write(f"Saving step {step}.", stopping=stopping)
        return bool(self.transfers.written and self.transfers.written.step == step)

    def _await_write(self, activity: str, *, stopping: bool) -> bool:
        """It gives way to a stop that memory can serve. Returns False then, and if the write is stuck."""
        if self.ledger.writing:
            self._link.enter(WorkerPhase.SAVING, activity)
        may_give_way = self.ledger.tiers.keeps and not stopping
        return self.transfers.wait_until_written(lambda: may_give_way and self._link.stop.requested)

    def _await_volume(self, step: int) -> None:
        self._link.enter(WorkerPhase.SAVING, f"Waiting for the volume, to save step {step}.")
        self._link.pause(RETRY_SECONDS)

    def _stops(self) -> bool:
        return self._group.any(self._link.stop.requested)

    def _leave(self, step: int, fate: _Fate, *, stopping: bool) -> bool:
        syncing = threading.Thread(target=self._sync_log, daemon=True)
        syncing.start()
        syncing.join(LOG_SECONDS if stopping and self.ledger.tiers.keeps else None)
        if self._group.is_leader and stopping:
            saved = fate is not _Fate.NOT_SAVED
            self._link.event(EventType.STOP, f"Stopped at step {step}, which {fate}.", step=step, saved=saved)
        # Once one rank says that it has stopped, all are killed. So the event must be out first.
        self._group.barrier()
        return not stopping

    def _sync_log(self) -> None:
        with suppress(OSError):
            self._log.sync()


def _first_ledger(context: CommonContext, state: State, tiers: Tiers, origin: Origin | None) -> Ledger:
    """Goes on from what the earlier attempts have left in the agents' memory."""
    attempt = context.assignment.attempt
    if not (origin and origin.in_memory):
        return Ledger(tiers, attempt)
    ledger = Ledger(tiers, attempt, origin.snapshot, origin.replicated, origin.writing)
    if ledger.writing and state.must_keep(ledger.writing.step):
        ledger.must_save = ledger.writing
    return ledger


def _policies(context: CommonContext, origin: Origin | None, step: int, steps_per_epoch: int) -> Policies:
    assignment = context.assignment
    history, cost, age = assignment.history.model_copy(), origin.manifest.timings if origin else None, 0.0
    if origin and origin.in_memory:
        history.forgive()
        last = assignment.launch.checkpoint or history.last_commit
        cost = last.timings if last else None
        age = max(0, time.time() - last.time.timestamp()) + last.timings.commit_seconds if last else 0
    failures = Failures.of(history, time.time())
    # A pod sees all of its node's cores, whatever its share of them is.
    threads = torch.get_num_threads() * assignment.ranks_on_host
    all_busy = assignment.in_pod or threads >= len(os.sched_getaffinity(0))
    return Policies(
        SavePolicy(context.spec, cost, time.monotonic(), steps_per_epoch, failures, age),
        SnapshotPolicy(context.spec, step, all_busy and context.group.device.type == "cpu"),
        ReplicaPolicy(),
    )
