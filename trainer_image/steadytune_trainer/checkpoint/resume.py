"""The leader's search among the run's own checkpoints, from the newest back."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from steadytune.errors import BadInput
from steadytune.status import Trouble
from steadytune.store import checkpoints, files, preference
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Damaged
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint.verify import PATIENT_SECONDS, Origin, Verify, retry
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment

# Where an older checkpoint will do, waiting for a file that may truly be gone soon costs more than it saves.
BRIEF_SECONDS = 3


class _Unreadable(Damaged):
    def __init__(self, error: OSError) -> None:
        self.error = error


class Search:
    def __init__(self, assignment: Assignment, record: RunRecord, link: Link) -> None:
        self._claim, self._recipe, self._link = assignment.claim, record.fingerprints.recipe, link
        self._rejected: dict[Checkpoint, Damaged] = {}
        self._may_be_late = assignment.launch.checkpoint is not None
        known = assignment.launch.checkpoint or assignment.history.last_commit
        self._promised = {Checkpoint.of(self._claim.folder, known.attempt, known.step)} if known else set()

    def newest(self, verify: Verify) -> Origin | None:
        """None only if the run has no checkpoint: with damaged ones alone, it fails."""
        if origin := preference.first_intact(self._candidates(), partial(self._check, verify), self._reject):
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
        return preference.first_intact(preference.candidates(saved), check)

    def _candidates(self) -> Iterator[Checkpoint]:
        """Listed anew each time, as the volume may have caught up."""
        while untried := self._untried():
            yield preference.candidates(untried)[0]

    def _untried(self) -> set[Checkpoint]:
        return {*checkpoints.committed(self._claim.folder), *self._promised} - self._rejected.keys()

    def _check(self, verify: Verify, checkpoint: Checkpoint) -> Origin:
        try:
            origin = self._open(checkpoint)
        except OSError as error:
            raise _Unreadable(error) from None
        if problem := verify(origin):
            raise _Unreadable(problem) if isinstance(problem, OSError) else problem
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

    def _reject(self, checkpoint: Checkpoint, damage: Damaged) -> None:
        self._rejected[checkpoint] = damage
        reason = files.explain(damage.error) if isinstance(damage, _Unreadable) else f"{damage}."
        message = f"The checkpoint at step {checkpoint.step} is damaged and is skipped: {reason}"
        self._claim.check()
        checkpoint.note_damage(reason)
        self._link.set_trouble(Trouble.CHECKPOINT_DAMAGED, message)
        self._link.event("damaged", message, step=checkpoint.step, path=f"checkpoints/{checkpoint.path.name}")
