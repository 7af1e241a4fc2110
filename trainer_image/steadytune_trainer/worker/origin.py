"""Where an attempt begins: at its run's newest checkpoint, at another run's, or at step 0."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch

from steadytune.errors import BadInput
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import LossScale, Score
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint import resume, seed
from steadytune_trainer.checkpoint.read import OPTIMIZER_PREFIX
from steadytune_trainer.checkpoint.resume import Origin
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.link import Link
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.wire import Assignment
from steadytune_trainer.worker.course import Course
from steadytune_trainer.worker.group import Group


@dataclass(frozen=True)
class Start:
    own: Origin | None = None
    seed: Origin | None = None
    """The other run's checkpoint, which is used only while this run has none."""
    step: int = 0
    with_optimizer: bool = True
    scores: list[Score] = field(default_factory=list)

    @classmethod
    def find(
        cls,
        assignment: Assignment,
        record: RunRecord,
        batches: Batches,
        group: Group,
        link: Link,
        meanwhile: Callable[[Origin], None] = lambda _: None,
    ) -> Self:
        """Collective. Of this run's own checkpoints. `meanwhile` is called while one is being verified."""
        spec = record.spec
        link.enter("loading", "Looking for the newest checkpoint.")
        if spec.checkpoint.enabled:
            own = resume.find(assignment, record, group, link, meanwhile)
        else:
            own = group.from_leader(partial(resume.find_unexported, assignment, record, link))
            if own and not Course(spec, batches, own.manifest.loop.scores).ends_at(own.manifest.step):
                own = None
        if own is None:
            return cls()
        if own.manifest.step > batches.total_steps:
            raise BadInput(
                f"spec.training: the run is already at step {own.manifest.step}, past the "
                f"{batches.total_steps} steps now asked for. Raise epochs or maxSteps, or choose a new "
                "folder."
            )
        return cls(own=own, step=own.manifest.step, scores=own.manifest.loop.scores)

    @classmethod
    def from_other_run(
        cls,
        assignment: Assignment,
        record: RunRecord,
        batches: Batches,
        skeleton: Skeleton,
        group: Group,
        link: Link,
    ) -> Self:
        """Collective."""
        link.enter("loading", "Verifying the checkpoint to start from.")
        start_from = record.spec.start_from
        assert start_from

        def check(checkpoint: Checkpoint) -> None:
            candidate = Origin(checkpoint, checkpoint.read_manifest())
            checkpoint.check_missing(candidate.manifest)
            if problem := resume.verify(group.broadcast(candidate), group, link):
                raise problem

        def choose() -> Origin:
            checkpoint, other = seed.find(
                record.spec, assignment.root, skeleton.trainable, check, partial(link.event, "warning")
            )
            seed.check_contents(record, other)
            return Origin(checkpoint, checkpoint.read_manifest())

        origin = _chosen_with_help(choose, group, link)
        step = origin.manifest.step if start_from.restore == "all" else 0
        seed.check_length(step, batches.total_steps)
        if group.is_leader:
            what = f"step {origin.manifest.step} of {start_from.run}"
            message = f"Starting from {what} (restore: {start_from.restore})."
            link.event(
                "startFrom",
                message,
                run=start_from.run,
                step=origin.manifest.step,
                restore=start_from.restore,
            )
        return cls(seed=origin, step=step, with_optimizer=start_from.restore != "weights")

    @property
    def source(self) -> Origin | None:
        return self.own or self.seed

    @property
    def loss_scale(self) -> LossScale | None:
        return self.source.manifest.loop.loss_scale if self.source and self.with_optimizer else None

    def restore(self, state: dict[str, torch.Tensor], link: Link, grid: Grid, rank: int) -> None:
        if self.source:
            link.enter("loading", f"Loading the checkpoint at step {self.source.manifest.step}.")
            wanted = [name for name in state if self.with_optimizer or not name.startswith(OPTIMIZER_PREFIX)]
            resume.load(self.source, {name: state[name] for name in wanted}, link, grid, rank)


def _chosen_with_help(choose: Callable[[], Origin], group: Group, link: Link) -> Origin:
    """The other ranks verify each candidate that the leader sends them, until it sends None."""
    if group.is_leader:
        chosen = choose()
        group.broadcast(None)
        return chosen
    while candidate := group.broadcast():
        resume.verify(chosen := candidate, group, link)
    return chosen
