"""One attempt on one rank: prepare, resume, train, export."""

import shutil
from functools import cached_property, partial
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from steadytune.errors import BadInput
from steadytune.protocol import Outcome, Progress
from steadytune.spec import JobSpec
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.contents import TokenizedData
from steadytune.store.manifest import best_first
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.frozen import FrozenWeights
from steadytune_trainer.checkpoint.origin import Origin
from steadytune_trainer.checkpoint.trial import try_saving
from steadytune_trainer.checkpoint.verify import await_file
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.export.publish import check_destination, publish
from steadytune_trainer.model import build
from steadytune_trainer.model.base import source
from steadytune_trainer.model.base.new_tokens import Vocabulary
from steadytune_trainer.model.base.tokenizer import JobTokenizer
from steadytune_trainer.model.kernels import attention, onednn
from steadytune_trainer.model.precision import DTYPES
from steadytune_trainer.model.probe import Probe
from steadytune_trainer.model.sharded import ShardedModel
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.preflight import checks
from steadytune_trainer.preflight.fitting import with_passes
from steadytune_trainer.runtime import flight_recorder
from steadytune_trainer.runtime.device import choose_device, memory_peaks, uuid_of
from steadytune_trainer.runtime.group import Group, choose_threads
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.tiers.plan import Tiers
from steadytune_trainer.train.announcing import announce
from steadytune_trainer.train.bad_steps import BadSteps
from steadytune_trainer.train.checkpointing import shard_layouts, start_checkpointer
from steadytune_trainer.train.compiling import compile_step
from steadytune_trainer.train.divergence import Divergence
from steadytune_trainer.train.flops import Flops, peak_flops
from steadytune_trainer.train.inputs import Inputs
from steadytune_trainer.train.loop import Loop
from steadytune_trainer.train.metrics import Metrics
from steadytune_trainer.train.objectives.choice import objective_of, try_out
from steadytune_trainer.train.objectives.own import load_own_loss
from steadytune_trainer.train.optimizer import Optimizer
from steadytune_trainer.train.reference import Reference
from steadytune_trainer.train.rendezvous import AgentStore
from steadytune_trainer.train.samples import Sampler
from steadytune_trainer.train.saving import Saving
from steadytune_trainer.train.schedule import Schedule
from steadytune_trainer.train.starting_point import StartingPoint
from steadytune_trainer.train.trainer import Trainer

transformers.logging.disable_progress_bar()
# The first call compiles a thousand patterns, which a worker can do while it stands by.
get_checkpoint_conversion_mapping("llama")


def run_attempt(assignment: Assignment, link: Link) -> Outcome:
    return _Attempt(assignment, link).run()


class _Attempt:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._assignment, self._spec, self._link = assignment, assignment.launch.spec, link
        self._group = _connect(assignment, link)
        self._agents = Agents(assignment, self._group)
        link.enter("preparing")
        self._inputs = Inputs(assignment, link)
        stored_code = self._group.from_leader(self._inputs.stored_loss_code)
        own_loss = load_own_loss(self._spec, assignment.root, stored_code)
        self._objective = objective_of(self._spec, own_loss)
        self._record = self._group.from_leader(
            partial(self._inputs.prepare, own_loss.code_hash if own_loss else None)
        )
        if self._group.is_leader and not self._inputs.stored:
            check_destination(self._record)
        self._tokens = self._open(self._record.train)
        if own_loss:
            try_out(self._objective, self._spec, self._tokens[0], self._group.device)
        self._schedule = Schedule(self._spec, self._batches_of(self._spec))
        self._reference = self._read_reference()
        self._model: ShardedModel | None = None
        self._tiers = Tiers()

    def run(self) -> Outcome:
        assignment, group, link = self._assignment, self._group, self._link
        start = StartingPoint.find(
            assignment, self._record, self._schedule.batches, self._agents, group, link, self._load_early
        )
        self._schedule.scores = list(start.scores)
        self._use_threads_of(start.own)

        last: Checkpoint | None
        if start.own and self._only_the_export_is_left(start.own):
            self._begin(start, start.own.manifest.loop.precision)
            last = start.own.checkpoint
            group.sum(0)
        else:
            first = self._first_point(start) if self._lacks_reference or not start.own else start
            start = start if start.own else first
            loop = self._set_up(first, start)
            if not loop.run(start):
                return Outcome.STOPPED
            last = loop.saving.newest
        if group.is_leader:
            self._finish(last)
        return Outcome.FINISHED

    def _batches_of(self, spec: JobSpec) -> Batches:
        return Batches(len(self._tokens), spec, self._record.train.sizes)

    @cached_property
    def _held_out(self) -> Tokens | None:
        return self._open(self._record.eval) if self._record.eval else None

    def _read_reference(self) -> Reference | None:
        if not (self._spec.preference and self._spec.preference.needs_reference):
            return None
        parts = [each for each in (self._tokens, self._held_out) if each is not None]
        return Reference(self._record, parts, self._assignment.claim, self._group, self._link)

    @property
    def _lacks_reference(self) -> bool:
        return bool(self._reference and not self._reference.is_whole)

    def _first_point(self, start: StartingPoint) -> StartingPoint:
        """Collective. A run that has a state of its own needs it only if it has lost its reference."""
        record, link = self._record, self._link
        if start.own and self._group.is_leader:
            path = self._assignment.claim.folder.reference
            link.event("warning", f"{path} is missing or damaged, so it is computed again.")
        first = StartingPoint.first(
            self._assignment, record, self._schedule.batches, self._skeleton, self._agents, self._group, link
        )
        if first.borrowed != record.started_from:
            if start.own:
                raise BadInput(
                    "spec.startFrom no longer gives the weights that this run began with, so its reference "
                    "cannot be computed again. Restore reference.bin from a copy, or choose a new folder."
                )
            record.started_from = first.borrowed
            self._reference = self._read_reference()
        return first

    def _only_the_export_is_left(self, origin: Origin) -> bool:
        """Then no model is loaded."""
        manifest = origin.manifest
        schedule = Schedule(self._spec, self._schedule.batches, manifest.loop.scores)
        in_doubt = manifest.loop.health.worse_since is not None
        return schedule.is_over(manifest.step) and not (origin.memory or in_doubt)

    def _use_threads_of(self, origin: Origin | None) -> None:
        threads = origin.manifest.threads if origin and origin.manifest.ranks == self._group.size else None
        torch.set_num_threads(choose_threads(self._assignment, threads))

    @cached_property
    def _base(self) -> Path:
        tell = partial(self._link.enter, "loading")
        return source.fetch_again(self._spec.model, self._assignment.root, self._record.model, True, tell)[0]

    @cached_property
    def _skeleton(self) -> Skeleton:
        """Once a run has looked at the weights' files, it opens them only to read from them."""
        record = self._record
        untied, vocabulary = record.untied, Vocabulary.of_run(record.model)
        skeleton = Skeleton.build(self._base, self._spec, untied is None, bool(untied), vocabulary)
        record.untied = skeleton.weights.untied if skeleton.weights else record.untied
        return skeleton

    def _load_early(self, unverified: Origin) -> None:
        """The base model is the same whichever checkpoint turns out to be intact."""
        if not (self._only_the_export_is_left(unverified) or self._lacks_reference):
            self._use_threads_of(unverified)
            self._load_model(StartingPoint(own=unverified, step=unverified.manifest.step))

    def _load_model(self, start: StartingPoint) -> ShardedModel:
        """Collective. It leaves out the trained weights, as `start` may yet turn out to be damaged."""
        if self._model is None:
            group, link = self._group, self._link
            link.enter("loading", "Loading the base model.", step=start.step)
            stored = self._inputs.stored if group.is_leader else None
            grid, self._tiers, self._record.passes, smaller = checks.check(
                self._assignment,
                self._skeleton,
                [self._tokens, *([self._held_out] if self._held_out else [])],
                self._record,
                self._schedule.batches,
                stored,
                not start.own,
                group,
                link,
            )
            self._spec = with_passes(self._spec, self._record.passes)
            self._flops = Flops.of(self._skeleton)  # While its weights are whole and not packed.
            show = link.show_progress("loading", "Loading the base model")
            frozen = FrozenWeights(self._assignment, self._agents, self._record.fingerprints.recipe, link)
            self._model = build.sharded_model(
                self._skeleton,
                self._spec,
                grid,
                group.arrange(grid),
                show,
                frozen if self._tiers.base else None,
            )
            link.heartbeat.smaller_passes = smaller  # They would not have helped with the weights.
        return self._model

    def _set_up(self, first: StartingPoint, start: StartingPoint) -> Loop:
        """The model takes the weights of `first`, which differs from `start` only to repair the reference."""
        assignment, group, link = self._assignment, self._group, self._link
        model = self._load_model(first)
        spec, record, batches = self._spec, self._record, self._schedule.batches
        optimizer = Optimizer(model, spec, group)
        link.enter("loading", step=start.step)
        target = (
            optimizer.state,
            self._skeleton,
            spec.training.seed,
            self._agents,
            link,
            model.grid,
            group.rank,
        )
        first.restore(*target)
        if record.rows is None or record.shortcuts is None:
            link.enter("probing", "Checking which shortcuts this model allows.")
            probe = Probe(model, int(self._tokens.lengths.max()), group)
            record.rows = record.rows or probe.rows()
            record.shortcuts = probe.shortcuts(record.rows)
        attention.switch(model.module, record.shortcuts.attention_per_example)
        chunked = record.shortcuts.chunked_loss
        trainer = Trainer(
            model,
            self._objective,
            optimizer,
            start.loss_scale,
            spec,
            record.rows,
            batches,
            group,
            link,
            chunked,
        )
        if spec.training.compile:
            compile_step(trainer, assignment.claim, group, link)
        layouts = shard_layouts(assignment, self._agents, self._tiers, model, optimizer)
        if not start.own and (spec.checkpoint.enabled or spec.export.enabled):
            try_saving(layouts[group.rank], assignment.claim, spec.checkpoint.enabled, group, link)
        if self._reference and self._lacks_reference:
            self._commit(start)  # So that a later attempt goes on with the same tokens and passes.
            self._reference.complete(trainer)
        if first is not start:
            start.restore(*target)

        flops, peak = self._flops, peak_flops(group.device, model.precision, group.size)
        facts = {
            "layout": model.grid.describe(),
            "passes": record.passes and record.passes.plain(),
            "flopsPerStep": flops.of_examples(self._tokens, batches.of_epoch()) / batches.steps_per_epoch,
            "peakFlops": peak,
        }
        metrics, progress = self._begin(start, model.precision, **facts)
        progress.peak_flops = peak
        checkpointer = start_checkpointer(
            assignment, record, self._agents, self._tiers, layouts, model.grid, start, batches, group, link
        )
        skipped = group.broadcast(assignment.history.skipped)
        bad_steps = BadSteps(
            spec, start.health, skipped, self._tokens, batches, link if group.is_leader else None
        )
        sampler = Sampler(model, record, JobTokenizer.of_run(self._base, record), group, link)
        saving = Saving(
            assignment, self._schedule, trainer, checkpointer, metrics, bad_steps.state, group, link
        )
        return Loop(
            schedule=self._schedule,
            trainer=trainer,
            tokens=self._tokens,
            held_out=self._held_out,
            held_out_sizes=record.eval.sizes if record.eval else [],
            flops=flops,
            bad_steps=bad_steps,
            divergence=Divergence(assignment, bad_steps, trainer, self._tokens, checkpointer, group, link),
            sampler=sampler,
            saving=saving,
            metrics=metrics,
            progress=progress,
            group=group,
            link=link,
        )

    def _commit(self, start: StartingPoint) -> None:
        if not self._group.is_leader:
            return
        if start.own and not self._assignment.claim.folder.record.exists():
            self._link.event("warning", "run.json is missing, and is written again for the same recipe.")
        self._inputs.commit(self._record, spare=start.own.checkpoint.path if start.own else None)

    def _open(self, data: TokenizedData) -> Tokens:
        return Tokens(await_file(self._assignment.run_folder / data.path, self._link))

    def _begin(self, start: StartingPoint, precision: str, **details: object) -> tuple[Metrics, Progress]:
        """Collective. Every check has passed, so the run is recorded and the attempt announced."""
        group, link, own = self._group, self._link, start.own
        self._commit(start)
        metrics = Metrics(self._assignment.claim, own, group.is_leader, partial(link.event, "warning"))
        total = self._schedule.batches.total_steps
        progress = self._progress = Progress(first_step=start.step, step=start.step, total_steps=total)
        progress.source, progress.first_loss = own.source if own else None, metrics.resumed_loss
        reached = max(metrics.previous_step, self._assignment.launch.reached_step)
        progress.lost_until_step = reached if reached > start.step else None
        progress.eval_loss = start.scores[-1].loss if start.scores else None
        if group.is_leader:
            progress.data = self._record.train.summary
            progress.eval_data = self._record.eval.summary if self._record.eval else None
        details["precision"] = str(DTYPES[precision]).removeprefix("torch.")
        announce(self._assignment, self._record, own, progress, details, self._agents, group, link)
        if group.is_leader:
            self._mention_new_length(total)
        return metrics, progress

    def _mention_new_length(self, now: int) -> None:
        stored = self._inputs.stored
        if stored and (before := self._batches_of(stored.spec).total_steps) != now:
            message = f"The length changed from {before} to {now} steps; the schedule follows the new length."
            self._link.event("length", message, before=before, totalSteps=now)

    def _finish(self, last: Checkpoint | None) -> None:
        link, step, schedule = self._link, self._progress.step, self._schedule
        link.stop.set_work_at_stake(False)
        if step < schedule.batches.total_steps:
            best, patience = best_first(schedule.scores)[0], self._spec.evaluation.early_stop_patience
            link.event(
                "earlyStop",
                f"Stopped early at step {step}: {patience} evaluation{'s' * (patience != 1)} in a row did "
                f"not improve on {best.loss:.4f} at step {best.step}.",
                step=step,
                bestStep=best.step,
            )
        if self._spec.export.enabled and last:
            link.clock.charge("exporting")
            publish(self._assignment, self._record, last, self._base, link)
        claim = self._assignment.claim
        for scratch in claim.folder.attempts.glob("*/scratch"):
            if int(scratch.parent.name) <= claim.number:
                shutil.rmtree(scratch, ignore_errors=True)
        link.clock.charge(None)
        link.event("finish", f"Finished at step {step}.", step=step, **memory_peaks(self._group.device))


def _connect(assignment: Assignment, link: Link) -> Group:
    spec = assignment.launch.spec
    link.enter("connecting", "Connecting the ranks.")
    if spec.training.deterministic:
        torch.use_deterministic_algorithms(True)
    device = choose_device(assignment)
    link.heartbeat.gpu = uuid_of(device)
    group = Group(assignment, device, AgentStore.connect(assignment))
    if group.device.type == "cpu" and onednn.is_faster_on_onednn():
        onednn.use_onednn()
    link.dump_collectives = partial(flight_recorder.dump, device)
    return group
