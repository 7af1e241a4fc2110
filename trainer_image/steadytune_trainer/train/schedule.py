"""When to evaluate and when the run is over. Pure: it follows from the spec and the evaluations so far."""

from dataclasses import dataclass, field

from steadytune.spec import JobSpec
from steadytune.store.manifest import Score, best_first
from steadytune.store.retention import must_keep
from steadytune_trainer.data.batches import Batches


@dataclass
class Schedule:
    spec: JobSpec
    batches: Batches
    scores: list[Score] = field(default_factory=list)

    def awaits_evaluation(self, step: int) -> bool:
        before, now = (self.spec.evaluation.count(n, self.batches.steps_per_epoch) for n in (step - 1, step))
        due = self.spec.data.has_eval and step > 0 and (now > before or step == self.batches.total_steps)
        return due and not (self.scores and self.scores[-1].step == step)

    def must_keep(self, step: int) -> bool:
        return must_keep(step, self.scores, self.spec)

    @property
    def has_stalled(self) -> bool:
        patience = self.spec.evaluation.early_stop_patience
        if not (patience and self.scores):
            return False
        return len(self.scores) - 1 - self.scores.index(best_first(self.scores)[0]) >= patience

    def ends_at(self, step: int) -> bool:
        return self.is_over(step) and step <= self.batches.total_steps

    def is_over(self, step: int) -> bool:
        return (step >= self.batches.total_steps or self.has_stalled) and not self.awaits_evaluation(step)
