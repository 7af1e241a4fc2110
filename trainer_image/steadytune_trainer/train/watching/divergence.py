"""Ends a run whose model has become far worse than it began, before anything of it is exported.

A high loss may only mean that harder rows have come, as in data that is not shuffled. So the model is
measured again on rows that it has seen, and has diverged only if it is now far worse on all of them.
"""

from steadytune.errors import Diverged
from steadytune.events import EventType
from steadytune.protocol import WorkerPhase
from steadytune.status.job import Trouble
from steadytune.store import checkpoints
from steadytune.store.record import start_from_lines
from steadytune_trainer.checkpoint.saving.checkpointer import Checkpointer
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.trainer import Trainer
from steadytune_trainer.train.watching import health
from steadytune_trainer.train.watching.bad_steps import BadSteps

LOWER_RATE_BY = 4


class Divergence:
    def __init__(
        self, context: Context, bad_steps: BadSteps, trainer: Trainer, checkpointer: Checkpointer
    ) -> None:
        self._assignment, self._spec, self._health = context.assignment, context.spec, bad_steps.state
        self._bad_steps, self._trainer, self._tokens = bad_steps, trainer, bad_steps.tokens
        self._checkpointer, self._group, self._link = checkpointer, context.group, context.link

    def check_if_due(self, step: int) -> None:
        since = self._health.worse_since
        if since and step - since + 1 >= self._spec.training.divergence_patience:
            self.check(step)

    def check(self, step: int) -> None:
        """Raises `Diverged`, or clears the suspicion. All ranks must call it."""
        if (first := self._health.first) is None:
            return
        self._link.enter(WorkerPhase.EVALUATING, "Checking that the model has not diverged.")
        since, losses = self._health.worse_since or step, []
        for seen in dict.fromkeys([first.step, max(first.step, since - 1), step]):
            losses.append(self._trainer.loss_on_rows_of(self._tokens, seen))
            if not health.is_far_worse(losses[-1], first):
                self._health.worse_since = None
                return

        alarm = health.current(self._health, Trouble.LOSS_SPIKE, since)
        since = min(since, alarm.step) if alarm else since
        self._checkpointer.wait_until_written()  # It may prune the checkpoint that we name.
        lines = [
            f"The run has diverged since step {since}. On the rows of step {first.step}, the loss was "
            f"{first.loss:.3g} and is now {losses[0]:.3g}. Nothing is exported.",
            *self._group.from_leader(lambda: self._way_back(since)),
        ]
        if self._group.is_leader:
            self._link.event(EventType.DIVERGED, lines[0], step=step, since=since)
        self._group.barrier()  # Once one rank fails, all are killed. So the event must be out first.
        raise Diverged(*lines)

    def _way_back(self, since: int) -> list[str]:
        """The update of the step before `since` may be the cause, so it goes back before that one too."""
        folder, rate = self._assignment.claim.folder, self._spec.peak_learning_rate
        earlier = [each.step for each in checkpoints.committed(folder) if each.step < since - 1]
        lines = ["To start again, choose a new folder and write under spec:"]
        if earlier:
            root = self._assignment.root if self._assignment.in_pod else None
            lines = [f"To go back to step {max(earlier)}, choose a new folder and write under spec:"]
            lines += start_from_lines(folder, root, "all", max(earlier))
        skipped = sorted({*(self._spec.training.skip_steps or []), since})
        return [
            *lines,
            "  training:",
            f"    learningRate: {rate / LOWER_RATE_BY:.1e}",
            f"    # If the rows of step {since} are to blame, keep your rate and write skipSteps: {skipped}",
            f"    # They are {self._bad_steps.describe_rows(since)}.",
        ]
