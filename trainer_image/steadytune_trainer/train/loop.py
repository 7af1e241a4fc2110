"""The training loop. Whether to save, evaluate or stop follows from values that all ranks share."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from steadytune.protocol import Progress
from steadytune.spec import JobSpec
from steadytune.store.manifest import LoopState, Score, best_first
from steadytune_trainer.checkpoint.checkpointer import Checkpointer
from steadytune_trainer.checkpoint.policy import RETRY_SECONDS, SavePolicy
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.train.metrics import Metrics
from steadytune_trainer.train.schedule import Schedule
from steadytune_trainer.train.stragglers import StragglerWatch
from steadytune_trainer.train.trainer import Trainer


@dataclass
class Loop:
    spec: JobSpec
    schedule: Schedule
    trainer: Trainer
    tokens: Tokens
    held_out: Tokens | None
    checkpointer: Checkpointer
    policy: SavePolicy
    metrics: Metrics
    progress: Progress
    group: Group
    link: Link
    stragglers: StragglerWatch = field(init=False)

    def __post_init__(self) -> None:
        self.stragglers = StragglerWatch(self.trainer.model, self.group, self.link)

    def run(self, from_other_run: bool = False) -> bool:
        """Returns whether the run is over and nobody asked to stop before its last step was saved.

        `from_other_run` says that the state came from another run, and is in no checkpoint of this one yet.
        """
        first, schedule, saving = self.progress.step, self.schedule, self.spec.checkpoint.enabled
        # A stop does not wait for an evaluation, so the step that we resume from may lack one.
        if late := schedule.awaits_evaluation(first):
            if (loss := self._evaluate()) is None:
                return False
            self.metrics.amend_resumed_line(loss)
        if schedule.is_over(first):
            return self._save_last(first, stopping=False)
        if saving and (from_other_run or (late and schedule.is_among_best(first))):
            self._save(first)

        step = first
        while True:
            step += 1
            line, (stop, timer, busy) = self._train(step)
            eval_loss = None
            if schedule.awaits_evaluation(step) and not stop:
                eval_loss = self._evaluate()
                stop = eval_loss is None
            self.metrics.write(step, **line, evalLoss=eval_loss)

            with self.link.clock.charging("blocked"):
                if stop or schedule.is_over(step):
                    return self._save_last(step, stop)
                if self.policy.is_due(step) or (saving and schedule.is_among_best(step)):
                    self._save_after_previous(step, busy)
                elif timer and not busy:
                    self._save(step)

    def _train(self, step: int) -> tuple[dict[str, float | None], tuple[bool, bool, bool]]:
        """Returns the step's metrics, and whether any rank wants a stop, wants a save, or is saving."""
        link, progress, began = self.link, self.progress, time.monotonic()
        link.clock.charge("redone" if step <= self.metrics.highest_step else "training")
        link.enter("forward", "Training.", step)
        found = self.trainer.accumulate(self.tokens, step)
        scale = self.trainer.loss_scale
        with link.clock.charging("blocked"):
            self.checkpointer.wait_for_snapshot()
        learning_rate = self.trainer.update(step, found.gradient_norm)

        is_time = self.group.is_leader and self.policy.is_time(time.monotonic(), link.save_requested)
        loss_sum, stop, timer, busy, *seconds = self.group.sum(
            found.loss_sum,
            link.stop.requested,
            is_time,
            self.checkpointer.is_busy(),
            *self.stragglers.forward_seconds(),
        )
        self.stragglers.record(seconds, time.monotonic() - began)
        progress.step, progress.loss = step, loss_sum / found.terms
        progress.tokens_per_second = found.tokens / (time.monotonic() - began)
        line = {
            "loss": progress.loss,
            "learningRate": learning_rate,
            "tokens": found.trained_tokens,
            "gradNorm": found.gradient_norm,
            "lossScale": scale.value if scale else None,
        }
        return line, (stop > 0, timer > 0, busy > 0)

    def _evaluate(self) -> float | None:
        """None if a stop cut it short."""
        assert self.held_out is not None
        with self.link.clock.charging("evaluating"):
            self.link.enter("evaluating", "Evaluating.")
            loss = self.trainer.evaluate(self.held_out)
        if loss is None:
            return None
        step, self.progress.eval_loss = self.progress.step, loss
        self.schedule.scores.append(Score(step=step, loss=loss))
        if self.group.is_leader:
            best = best_first(self.schedule.scores)[0]
            standing = "so far" if best.step == step else f"is {best.loss:.4f} at step {best.step}"
            message = f"Evaluation loss at step {step}: {loss:.4f}, the best {standing}."
            self.link.event("evaluation", message, step=step, loss=loss, bestStep=best.step)
        return loss

    def _save(self, step: int, waited_seconds: float = 0, blocking: bool = False) -> None:
        self.link.save_requested = False
        trainer = self.trainer
        state = LoopState(
            precision=trainer.model.precision,
            loss_scale=trainer.loss_scale,
            scores=list(self.schedule.scores),
        )
        self.checkpointer.save(step, state, waited_seconds, blocking)

    def _save_after_previous(self, step: int, busy: bool = True, blocking: bool = False) -> bool:
        """Returns False, having started none, only if some rank's writer is stuck."""
        began = time.monotonic()
        if busy:
            self.link.enter("saving", "Waiting for the previous save.")
            if self.group.any(not self.checkpointer.wait_until_idle()):
                return False
        self._save(step, time.monotonic() - began, blocking)
        return True

    def _save_last(self, step: int, stopping: bool) -> bool:
        """A stop tries once. A finished run has nothing else to do, so it waits for the volume to heal."""
        if not self.spec.checkpoint.enabled and (stopping or not self.spec.export.enabled):
            with suppress(OSError):
                self.metrics.sync()
            return self._leave(step, stopping, saved=False)
        while True:
            if self._save_after_previous(step, blocking=True):
                self.link.enter("saving", f"Saving step {step}.")
                self.checkpointer.wait_until_idle()
            committed = self.checkpointer.committed
            saved, stop = self.group.sum(bool(committed and committed.step == step), self.link.stop.requested)
            if saved or stopping or stop:
                return self._leave(step, stopping or not saved, bool(saved))
            self.link.enter("saving", f"Waiting for the volume, to save step {step}.")
            self.link.pause(RETRY_SECONDS)

    def _leave(self, step: int, stopping: bool, saved: bool) -> bool:
        if self.group.is_leader and stopping:
            message = f"Stopped at step {step}, which {'is saved' if saved else 'is not saved'}."
            self.link.event("stop", message, step=step, saved=saved)
        # Once one rank says that it has stopped, all are killed. So the event must be out first.
        self.group.sum(0)
        return not stopping
