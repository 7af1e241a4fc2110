"""Where an attempt begins: at its run's newest snapshot or checkpoint, at another run's, or at step 0."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch

from steadytune.errors import BadInput
from steadytune.events import EventType
from steadytune.protocol import WorkerPhase
from steadytune.records import digest
from steadytune.store import files, logs
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Health, LossScale, Manifest, Score
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.checkpoint.restoring.search import Search
from steadytune_trainer.checkpoint.restoring.verify import Verify, await_file, choose_together
from steadytune_trainer.checkpoint.starting import start_from
from steadytune_trainer.checkpoint.starting.peft_adapter import PeftAdapter
from steadytune_trainer.checkpoint.state import OPTIMIZER_PREFIX
from steadytune_trainer.model.loading import fill_trained
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.schedule import Schedule
from steadytune_trainer.train.setup import same_run
from steadytune_trainer.train.setup.building import BuiltModel, ModelBuilder
from steadytune_trainer.train.setup.job import ResolvedJob
from steadytune_trainer.train.setup.reference import Reference


@dataclass(frozen=True)
class StartingPoint:
    own: Origin | None = None
    other: Origin | None = None
    """The other run's checkpoint, which is used only while this run has none."""
    adapter: PeftAdapter | None = None
    """In place of `other`."""
    step: int = 0
    with_optimizer: bool = True
    scores: list[Score] = field(default_factory=list)
    reference: Reference | None = None
    step_zero: "StartingPoint | None" = None
    """To repair the reference, the model first takes the weights that the run began with."""
    only_exports: bool = False
    """Then no model is loaded."""

    @classmethod
    def newest(
        cls, context: Context, agents: Agents, job: ResolvedJob, meanwhile: Callable[[Origin], None]
    ) -> Self:
        """Returns the newest intact state of this run. All ranks must call it.

        `meanwhile` is called while a state is being verified.
        """
        context.link.enter(WorkerPhase.LOADING, "Looking for the newest checkpoint.")

        def is_last(manifest: Manifest) -> bool:
            return Schedule(context.spec, job.batches, manifest.loop.scores).ends_at(manifest.step)

        search = Search(context, agents, job.record.fingerprints.recipe, is_last)
        if context.spec.checkpoint.enabled:
            own = choose_together(search.newest, agents, context, meanwhile)
        else:
            own = context.group.from_leader(search.awaiting_export)
        if own is None:
            return cls()
        same_run.check_length(own.manifest.step, job.batches.total_steps)
        return cls(own=own, step=own.manifest.step, scores=own.manifest.loop.scores)

    @classmethod
    def first(cls, context: Context, agents: Agents, job: ResolvedJob, skeleton: Skeleton) -> Self:
        """Returns where the run begins while it has no state of its own. All ranks must call it."""
        assignment, group, link, record = context.assignment, context.group, context.link, job.record
        if not (wanted := record.spec.start_from):
            return cls()
        if wanted.adapter:
            link.enter(WorkerPhase.LOADING, "Reading the adapter to start from.")
            find = partial(PeftAdapter.find, record.spec, assignment.root, skeleton)
            adapter = group.from_leader(lambda: find(partial(link.enter, WorkerPhase.LOADING), link.tick))
            if group.is_leader:
                message = f"Starting from the adapter {wanted.adapter}."
                link.event(EventType.START_FROM, message, adapter=wanted.adapter)
            return cls(adapter=adapter)
        link.enter(WorkerPhase.LOADING, "Verifying the checkpoint to start from.")

        def check(verify: Verify, checkpoint: Checkpoint) -> None:
            candidate = Origin(checkpoint, checkpoint.read_manifest())
            checkpoint.check_missing(candidate.manifest)
            if problem := verify(candidate):
                raise problem

        def choose(verify: Verify) -> Origin:
            checkpoint, other = start_from.find(
                record.spec, assignment.root, skeleton.trainable, partial(check, verify)
            )
            start_from.check_contents(record, other)
            return Origin(checkpoint, checkpoint.read_manifest())

        origin = choose_together(choose, agents, context)
        step = origin.manifest.step if wanted.restore == "all" else 0
        start_from.check_length(step, job.batches.total_steps)
        if group.is_leader:
            if step:
                _keep_curve(RunFolder(assignment.root / str(wanted.run)), step, assignment.claim)
            theirs = origin.manifest.step
            message = f"Starting from step {theirs} of {wanted.run} (restore: {wanted.restore})."
            link.event(EventType.START_FROM, message, run=wanted.run, step=theirs, restore=wanted.restore)
        return cls(other=origin, step=step, with_optimizer=wanted.restore != "weights")

    @property
    def source(self) -> Origin | None:
        return self.own or self.other

    @property
    def borrowed(self) -> str | None:
        """Tells the weights that `startFrom` gives from any others."""
        if self.other:
            return digest([shard.xxh3 for shard in self.other.manifest.files])
        return self.adapter.xxh3 if self.adapter else None

    @property
    def health(self) -> Health:
        """A run that continues another knows its losses, and begins without its alarms."""
        known = self.source.manifest.loop.health if self.source and self.step else Health()
        return known.model_copy(deep=True) if self.own else Health(losses=known.losses, lowest=known.lowest)

    @property
    def loss_scale(self) -> LossScale | None:
        return self.source.manifest.loop.loss_scale if self.source and self.with_optimizer else None

    def restore(
        self, context: Context, agents: Agents, state: dict[str, torch.Tensor], built: BuiltModel
    ) -> None:
        """Gives the trained weights their values, which they get nowhere else."""
        link, skeleton, seed = context.link, built.skeleton, context.spec.training.seed
        weights = {name: each for name, each in state.items() if not name.startswith(OPTIMIZER_PREFIX)}
        if source := self.source:
            link.enter(WorkerPhase.LOADING, f"Loading {source.describe()}.")
            wanted = state if self.with_optimizer else weights
            source.load(context, agents, wanted, built.model.grid)
            return
        fill_trained(
            skeleton, state, seed, link.show_progress(WorkerPhase.LOADING, "Loading the weights to train")
        )
        if self.adapter:
            await_file(self.adapter.path, link)
            self.adapter.load(weights, skeleton, link.tick)


def choose_start(context: Context, agents: Agents, job: ResolvedJob, builder: ModelBuilder) -> StartingPoint:
    """All ranks must call it. Meanwhile the frozen weights load, as they are the same for any state."""
    reference = _read_reference(context, job)
    lacks_reference = bool(reference and not reference.is_whole)

    def build_early(unverified: Origin) -> None:
        if not (_only_the_export_is_left(context, job, unverified) or lacks_reference):
            _use_threads_of(context, unverified)
            builder.build(unverified.manifest.step, is_fresh=False)

    start = StartingPoint.newest(context, agents, job, build_early)
    _use_threads_of(context, start.own)
    if start.own and _only_the_export_is_left(context, job, start.own):
        return replace(start, only_exports=True)
    if start.own and not lacks_reference:
        return replace(start, reference=reference)

    if start.own and context.group.is_leader:
        path = context.claim.folder.reference
        context.link.warn(f"{path} is missing or damaged, so it is computed again.")
    first = StartingPoint.first(context, agents, job, builder.skeleton)
    if start.own:
        if first.borrowed != job.record.started_from:
            raise BadInput(
                "spec.startFrom no longer gives the weights that this run began with, so its reference "
                "cannot be computed again. Restore reference.bin from a copy, or choose a new folder."
            )
        return replace(start, reference=reference, step_zero=first)
    if first.borrowed != job.record.started_from:
        job.record.started_from = first.borrowed
        reference = _read_reference(context, job)
    return replace(first, reference=reference)


def commit_record(context: Context, job: ResolvedJob, start: StartingPoint) -> None:
    """Writes `run.json`. Call it once every check before the first step has passed."""
    if not context.group.is_leader:
        return
    if start.own and not context.claim.folder.record.exists():
        context.link.warn("run.json is missing, and is written again for the same recipe.")
    job.inputs.commit(job.record, spare=start.own.checkpoint.path if start.own else None)


def _read_reference(context: Context, job: ResolvedJob) -> Reference | None:
    wanted = context.spec.preference
    return Reference(context, job.record, job.all_tokens) if wanted and wanted.needs_reference else None


def _only_the_export_is_left(context: Context, job: ResolvedJob, origin: Origin) -> bool:
    manifest = origin.manifest
    is_in_doubt = manifest.loop.health.worse_since is not None
    is_over = Schedule(context.spec, job.batches, manifest.loop.scores).is_over(manifest.step)
    return is_over and not (origin.in_memory or is_in_doubt)


def _use_threads_of(context: Context, origin: Origin | None) -> None:
    """The count changes the order of sums, so a resumed run keeps the recorded one."""
    recorded = origin.manifest.threads if origin and origin.manifest.ranks == context.group.size else None
    share = max(1, len(os.sched_getaffinity(0)) // context.assignment.ranks_on_host)
    torch.set_num_threads(torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else recorded or share)


def _keep_curve(other: RunFolder, step: int, claim: Claim) -> None:
    """For the report, as the other run may then be deleted."""
    logged = (logs.read_log(path, logs.is_metrics).lines for path in (other.earlier_metrics, other.metrics))
    claim.check()
    files.publish(
        claim.folder.earlier_metrics, logs.encode(n for each in logged for n in each if n["step"] <= step)
    )
