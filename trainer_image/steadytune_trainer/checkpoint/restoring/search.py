"""The leader's search among the run's own snapshots and checkpoints, from the newest back."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from steadytune.errors import BadInput
from steadytune.events import EventType
from steadytune.status.job import Trouble
from steadytune.status.snapshots import SnapshotId
from steadytune.store import checkpoints, files, ordering
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Damaged, Manifest
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin, open_snapshot
from steadytune_trainer.checkpoint.restoring.verify import PATIENT_SECONDS, DamagedCopy, Verify, retry
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.tiers.client import Unreachable
from steadytune_trainer.tiers.node import damage_event

# Where an older checkpoint will do, waiting for a file that may truly be gone soon costs more than it saves.
BRIEF_SECONDS = 3


class _Unreadable(Damaged):
    def __init__(self, error: OSError) -> None:
        self.error = error


class _Needless(Damaged):
    """Only the export is left, and that reads the checkpoint."""


class Search:
    def __init__(
        self, context: CommonContext, agents: Agents, fingerprint: str, is_last: Callable[[Manifest], bool]
    ) -> None:
        assignment = context.assignment
        self._spec, self._agents, self._is_last = context.spec, agents, is_last
        self._skipped: set[SnapshotId] = set()
        self._claim, self._recipe, self._link = context.claim, fingerprint, context.link
        self._rejected: dict[Checkpoint, Damaged] = {}
        self._may_be_late = assignment.launch.checkpoint is not None
        known = assignment.launch.checkpoint or assignment.history.last_commit
        self._promised = {Checkpoint.of(self._claim.folder, known.attempt, known.step)} if known else set()

    def newest(self, verify: Verify) -> Origin | None:
        """None only if the run has no checkpoint: with damaged ones alone, it fails."""
        if origin := ordering.first_intact(self._candidates(), partial(self._check, verify), self._reject):
            if not origin.in_memory:
                origin.checkpoint.note_damage(None)
            return origin
        for damage in self._rejected.values():
            if isinstance(damage, _Unreadable):  # It may pass, so it gets a restart.
                raise damage.error
        if self._rejected:
            found = "; ".join(f"{each.path.name}: {damage}" for each, damage in self._rejected.items())
            raise BadInput(
                f"The run has checkpoints, but none is intact ({found}). "
                "Restore one from a copy, or start afresh as a new job in a new folder."
            )
        return None

    def awaiting_export(self) -> Origin | None:
        """In a run without checkpoints: the weights that an attempt died exporting."""

        def check(weights: Checkpoint) -> Origin:
            manifest = weights.verify(self._link.tick)
            manifest.check_recipe(self._recipe)
            return Origin(weights, manifest)

        saved = checkpoints.awaiting_export(self._claim.folder)
        origin = ordering.first_intact(ordering.candidates(saved), check)
        return origin if origin and self._is_last(origin.manifest) else None

    def _candidates(self) -> Iterator[SnapshotId | Checkpoint]:
        """Listed anew each time, as the volume may have caught up. At the same step, memory comes first."""
        while True:
            snapshots = set(self._agents.snapshots()) - self._skipped
            untried: list[SnapshotId | Checkpoint] = [*snapshots, *self._untried()]
            if not untried:
                return
            yield ordering.candidates(untried)[0]

    def _untried(self) -> set[Checkpoint]:
        return {*checkpoints.committed(self._claim.folder), *self._promised} - self._rejected.keys()

    def _check(self, verify: Verify, candidate: SnapshotId | Checkpoint) -> Origin:
        try:
            origin = self._open(candidate) if isinstance(candidate, Checkpoint) else self._recall(candidate)
        except Unreachable as error:
            raise Damaged(f"it cannot be read. {error}".removesuffix(".")) from None
        except OSError as error:
            if isinstance(candidate, SnapshotId):
                raise
            raise _Unreadable(error) from None
        if problem := verify(origin):
            raise _Unreadable(problem) if isinstance(problem, OSError) else problem
        return origin

    def _recall(self, snapshot: SnapshotId) -> Origin:
        origin = open_snapshot(snapshot, self._agents, self._claim.folder, self._spec)
        origin.manifest.check_recipe(self._recipe)
        if origin.saved and self._is_last(origin.manifest):
            raise _Needless
        return origin

    def _open(self, checkpoint: Checkpoint) -> Origin:
        last_hope = self._may_be_late and not checkpoint.path.exists() and self._untried() == self._promised
        patience = PATIENT_SECONDS if last_hope else BRIEF_SECONDS
        with suppress(FileNotFoundError):
            retry((checkpoint.path / checkpoints.MANIFEST).stat, patience, self._link)
        manifest = checkpoint.read_manifest()
        manifest.check_recipe(self._recipe)
        for shard in manifest.files:
            try:
                retry((checkpoint.path / shard.name).stat, BRIEF_SECONDS, self._link)
            except FileNotFoundError:
                raise Damaged(f"{shard.name} is missing") from None
        return Origin(checkpoint, manifest)

    def _reject(self, candidate: SnapshotId | Checkpoint, damage: Damaged) -> None:
        if isinstance(candidate, Checkpoint):
            self._reject_checkpoint(candidate, damage)
        elif isinstance(damage, DamagedCopy):
            reason, shard, node = damage.args
            self._agents.forget(shard, node)
            self._link.send(event=damage_event(shard, node, reason))
        else:
            self._skipped.add(candidate)
            if not isinstance(damage, _Needless):
                self._link.warn(f"The snapshot of step {candidate.step} is skipped: {damage}.")

    def _reject_checkpoint(self, checkpoint: Checkpoint, damage: Damaged) -> None:
        self._rejected[checkpoint] = damage
        reason = files.explain(damage.error) if isinstance(damage, _Unreadable) else f"{damage}."
        message = f"The checkpoint at step {checkpoint.step} is damaged and is skipped: {reason}"
        self._claim.check()
        checkpoint.note_damage(reason)
        self._link.set_trouble(Trouble.CHECKPOINT_DAMAGED, message)
        self._link.event(
            EventType.DAMAGED, message, step=checkpoint.step, path=f"checkpoints/{checkpoint.path.name}"
        )
