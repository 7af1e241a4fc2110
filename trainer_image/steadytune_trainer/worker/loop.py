"""The training loop. Whether to save, evaluate or stop follows from values that all ranks share."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from steadytune.protocol import Progress
from steadytune.spec import JobSpec
from steadytune_trainer.checkpoint.policy import RETRY_SECONDS, SavePolicy
from steadytune_trainer.checkpoint.saver import Saver
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.link import Link
from steadytune_trainer.worker.group import Group
from steadytune_trainer.worker.metrics import Metrics
from steadytune_trainer.worker.pace import PaceWatch
from steadytune_trainer.worker.trainer import Trainer


@dataclass
class Loop:
    spec: JobSpec
    trainer: Trainer
    tokens: Tokens
    held_out: Tokens | None
    saver: Saver
    policy: SavePolicy
    metrics: Metrics
    progress: Progress
    group: Group
    link: Link
    pace: PaceWatch = field(init=False)

    def __post_init__(self) -> None:
        self.pace = PaceWatch(self.trainer.model, self.group, self.link)

    def run(self) -> bool:
        """Returns whether the last step was reached and nobody asked to stop before it was saved."""
        link, saver, progress = self.link, self.saver, self.progress
        if not self._finish_interrupted_evaluation():
            return False
        for step in range(progress.step + 1, progress.total_steps + 1):
            began = time.monotonic()
            link.charge("redone" if step <= self.metrics.highest_step else "training")
            link.enter("forward", "Training.", step)
            loss_sum, trained, seen = self.trainer.accumulate(self.tokens, step)
            with link.charging("blocked"):
                saver.wait_for_snapshot()
            learning_rate = self.trainer.update(step)

            timer = self.group.is_leader and self.policy.is_time(time.monotonic())
            loss_sum, stop, timer_votes, busy, *paces = self.group.sum(
                loss_sum, link.stop_requested, timer, saver.is_busy(), *self.pace.ballot()
            )
            self.pace.count(paces, time.monotonic() - began)
            progress.step, progress.loss = step, loss_sum / trained
            progress.tokens_per_second = seen / (time.monotonic() - began)

            eval_loss = None
            if self._evaluates(step) and not stop:
                eval_loss = self._evaluate()
                stop = eval_loss is None
            self.metrics.write(step, progress.loss, learning_rate, trained, eval_loss)

            with link.charging("blocked"):
                if stop or step == progress.total_steps:
                    return self._save_last(step, stopping=bool(stop))
                if self.policy.is_due(step):
                    self._save_after_previous(step, bool(busy))
                elif timer_votes and not busy:
                    saver.save(step)
        return True

    def _evaluates(self, step: int) -> bool:
        interval = self.spec.evaluation.every_steps or self.trainer.batches.steps_per_epoch
        return self.held_out is not None and (step % interval == 0 or step == self.progress.total_steps)

    def _evaluate(self) -> float | None:
        """None if a stop cut it short."""
        assert self.held_out is not None
        with self.link.charging("evaluating"):
            self.link.enter("evaluating", "Evaluating.")
            loss = self.trainer.evaluate(self.held_out)
        if loss is not None:
            self.progress.eval_loss = loss
            if self.group.is_leader:
                step = self.progress.step
                self.link.event(
                    "evaluation", f"Evaluation loss at step {step}: {loss:.4f}.", step=step, loss=loss
                )
        return loss

    def _finish_interrupted_evaluation(self) -> bool:
        step = self.progress.step
        if step and self._evaluates(step) and not self.group.any("evalLoss" in self.metrics.resumed_line):
            if (loss := self._evaluate()) is None:
                return False
            self.metrics.amend_resumed_line(loss)
            self.metrics.sync()
        return True

    def _save_after_previous(self, step: int, busy: bool = True, blocking: bool = False) -> bool:
        """Returns False, having started none, only if some rank's writer is stuck."""
        began = time.monotonic()
        if busy:
            self.link.enter("saving", "Waiting for the previous save.")
            if self.group.any(not self.saver.wait_until_idle()):
                return False
        self.saver.save(step, time.monotonic() - began, blocking)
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
                self.saver.wait_until_idle()
            committed = self.saver.committed
            saved, stop = self.group.sum(bool(committed and committed.step == step), self.link.stop_requested)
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
