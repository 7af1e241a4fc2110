"""One attempt on one rank: prepare, resume, train, export."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

import torch
import transformers

from steadytune.protocol import Outcome, Progress
from steadytune.status import Trouble
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.contents import TokenizedData
from steadytune.store.manifest import best_first
from steadytune_trainer.checkpoint import resume
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.saver import Saver
from steadytune_trainer.checkpoint.snapshot import Layout
from steadytune_trainer.checkpoint.trial import try_saving
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.export.publish import publish
from steadytune_trainer.link import Link
from steadytune_trainer.model import build, rows, source
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.wire import Assignment
from steadytune_trainer.worker import preflight
from steadytune_trainer.worker.course import Course
from steadytune_trainer.worker.group import Group, choose_threads, dump_flight_recorder
from steadytune_trainer.worker.inputs import Inputs
from steadytune_trainer.worker.loop import Loop
from steadytune_trainer.worker.metrics import Metrics
from steadytune_trainer.worker.optimizer import Optimizer
from steadytune_trainer.worker.origin import Start
from steadytune_trainer.worker.trainer import Trainer

transformers.logging.disable_progress_bar()


def run_attempt(assignment: Assignment, link: Link) -> Outcome:
    return _Attempt(assignment, link).run()


class _Attempt:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._assignment, self._spec, self._link = assignment, assignment.launch.spec, link
        self._group = _connect(assignment, link)
        link.enter("preparing")
        self._inputs = Inputs(assignment, link)
        self._record = self._group.from_leader(self._inputs.prepare)
        self._tokens = self._open(self._record.train)
        self._course = Course(self._spec, Batches(len(self._tokens), self._spec))

    def run(self) -> Outcome:
        assignment, record, group, link = self._assignment, self._record, self._group, self._link
        start = Start.find(assignment, record, self._course.batches, group, link)
        self._course.scores = list(start.scores)
        manifest = start.own.manifest if start.own else None
        threads = manifest.threads if manifest and manifest.ranks == group.size else None
        torch.set_num_threads(choose_threads(assignment, threads))
        link.enter("loading", "Loading the base model.", step=start.step)
        base, _ = source.fetch(
            self._spec.model, assignment.root, record.model.commit, on_progress=partial(link.enter, "loading")
        )

        last: Checkpoint | None
        if start.own and self._course.is_over(start.step):  # Only the export is left: no model is loaded.
            self._begin(start, start.own.manifest.loop.precision)
            last = start.own.checkpoint
            group.sum(0)
        else:
            loop = self._set_up(start, base)
            if not loop.run(seeded=not start.own and bool(self._spec.start_from)):
                return Outcome.STOPPED
            last = loop.saver.committed
        if group.is_leader:
            self._finish(last, base)
        return Outcome.FINISHED

    def _set_up(self, start: Start, base: Path) -> Loop:
        assignment, group, link = self._assignment, self._group, self._link
        spec, record, batches = self._spec, self._record, self._course.batches
        skeleton = Skeleton.build(base, spec, with_weights=True)
        if spec.start_from and not start.own:
            start = Start.from_other_run(assignment, record, batches, skeleton, group, link)
        grid = preflight.check(assignment, skeleton, self._tokens, not start.own, group, link)

        show = link.show_progress("loading", "Loading the base model")
        model = build.sharded_model(
            skeleton, spec, grid, group.arrange(grid), show, resuming=bool(start.source)
        )
        optimizer = Optimizer(model, spec, group)
        start.restore(optimizer.state, link)
        if record.rows is None:
            link.enter("probing", "Checking whether examples can share a row.")
            record.rows = rows.choose(model, self._tokens, group)
        trainer = Trainer(model, optimizer, start.loss_scale, spec, record.rows, batches, group, link)
        layout = Layout(
            optimizer.state if spec.checkpoint.enabled else dict(model.trainable), optimizer.owned
        )
        if not start.own and (spec.checkpoint.enabled or spec.export.enabled):
            try_saving(layout, assignment.claim, spec.checkpoint.enabled, group, link)

        metrics, progress = self._begin(start, model.precision, layout=grid.describe())
        cost = start.own.manifest.timings if start.own else None
        policy = SavePolicy(spec, cost, time.monotonic(), batches.steps_per_epoch)
        saver = Saver(assignment, record, layout, group.store, policy, metrics.sync, link)
        held_out = self._open(record.eval) if record.eval else None
        return Loop(
            spec, self._course, trainer, self._tokens, held_out, saver, policy, metrics, progress, group, link
        )

    def _open(self, data: TokenizedData) -> Tokens:
        return Tokens(resume.await_file(self._assignment.run_folder / data.path, self._link))

    def _begin(self, start: Start, precision: str, **details: str) -> tuple[Metrics, Progress]:
        """Collective. Every check has passed, so the run is recorded and the attempt announced."""
        group, link, own = self._group, self._link, start.own
        if group.is_leader:
            self._inputs.commit(self._record, spare=own.checkpoint.path if own else None)
        metrics = Metrics(self._assignment.claim, own.checkpoint if own else None, write=group.is_leader)
        total, pids = self._course.batches.total_steps, group.gather(os.getpid())
        progress = self._progress = Progress(first_step=start.step, step=start.step, total_steps=total)
        progress.eval_loss = start.scores[-1].loss if start.scores else None
        if group.is_leader:
            progress.data = self._record.train.summary
            progress.eval_data = self._record.eval.summary if self._record.eval else None
        link.begin_training(progress)
        if group.is_leader:
            begins = f"resumes from step {start.step}" if own else f"starts at step {start.step}"
            ranks = f"{group.size} {group.device.type.upper()} rank{'s' * (group.size > 1)}"
            link.event(
                "start",
                f"Attempt {self._assignment.attempt} {begins} of {total}, on {ranks}.",
                own.checkpoint.status(own.manifest) if own else None,
                attempt=self._assignment.attempt,
                step=start.step,
                totalSteps=total,
                workers=[{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
                threads=torch.get_num_threads(),
                rows=self._record.rows,
                precision=str(build.DTYPES[precision]).removeprefix("torch."),
                **details,
            )
            self._mention_new_length(total)
        return metrics, progress

    def _mention_new_length(self, now: int) -> None:
        stored = self._inputs.stored
        if stored and (before := Batches(len(self._tokens), stored.spec).total_steps) != now:
            message = f"The length changed from {before} to {now} steps; the schedule follows the new length."
            self._link.event("length", message, before=before, totalSteps=now)

    def _finish(self, last: Checkpoint | None, base: Path) -> None:
        link, step, course = self._link, self._progress.step, self._course
        link.set_work_at_stake(False)
        if step < course.batches.total_steps:
            best, patience = best_first(course.scores)[0], self._spec.evaluation.early_stop_patience
            link.event(
                "earlyStop",
                f"Stopped early at step {step}: {patience} evaluation{'s' * (patience != 1)} in a row did "
                f"not improve on {best.loss:.4f} at step {best.step}.",
                step=step,
                bestStep=best.step,
            )
        if self._spec.export.enabled and last:
            link.charge("exporting")
            publish(self._assignment, self._record, last, base, link)
        claim = self._assignment.claim
        for scratch in claim.folder.attempts.glob("*/scratch"):
            if int(scratch.parent.name) <= claim.number:
                shutil.rmtree(scratch, ignore_errors=True)
        link.charge(None)
        link.event("finish", f"Finished at step {step}.", step=step)


def _connect(assignment: Assignment, link: Link) -> Group:
    spec = assignment.launch.spec
    link.enter("connecting", "Connecting the ranks.")
    if spec.training.deterministic:
        torch.use_deterministic_algorithms(True)
    group = Group(assignment)
    trace = assignment.claim.path / f"rank-{assignment.rank}.collectives.json"
    link.dump_collectives = partial(dump_flight_recorder, trace)
    if spec.gpus_per_node and group.device.type == "cpu":
        message = "spec.resources asks for GPUs, but torch sees none and trains on the CPU. Check spec.image."
        link.set_trouble(Trouble.GPUS_UNUSED, message)
    return group
