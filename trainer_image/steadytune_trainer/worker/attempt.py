"""One attempt on one rank: prepare, resume, train, export."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

from steadytune.errors import BadInput
from steadytune.protocol import Outcome, Progress
from steadytune.status import Trouble
from steadytune.store import files
from steadytune.store.contents import TokenizedData
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint import resume
from steadytune_trainer.checkpoint.policy import RETRY_SECONDS, SavePolicy
from steadytune_trainer.checkpoint.saver import Saver
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.link import Link
from steadytune_trainer.model import build, export, rows, source
from steadytune_trainer.wire import Assignment
from steadytune_trainer.worker.group import Group, choose_threads, dump_flight_recorder
from steadytune_trainer.worker.inputs import Inputs
from steadytune_trainer.worker.loop import Loop
from steadytune_trainer.worker.metrics import Metrics
from steadytune_trainer.worker.trainer import Trainer

transformers.logging.disable_progress_bar()


def run_attempt(assignment: Assignment, link: Link) -> Outcome:
    spec, claim = assignment.launch.spec, assignment.claim
    group = _connect(assignment, link)

    link.enter("preparing")
    inputs = Inputs(assignment, link)
    record = group.from_leader(inputs.prepare)
    tokens = _open(record.train, assignment, link)
    held_out = _open(record.eval, assignment, link) if record.eval else None
    batches = Batches(len(tokens), spec)
    origin = _find_origin(assignment, record, batches, group, link)
    first_step = origin.manifest.step if origin else 0

    link.enter("loading", "Loading the base model.", step=first_step)
    base, _ = source.fetch(spec.model, assignment.root, record.model.commit)
    model = build.sharded_model(base, spec, group.mesh, link.tick)
    if record.rows is None:
        link.enter("probing", "Checking whether examples can share a row.")
        record.rows = rows.choose(model, tokens, group)
    trainer = Trainer(model, spec, record.rows, batches, group, link)
    if origin:
        link.enter("loading", f"Loading the checkpoint at step {first_step}.")
        resume.load(origin, trainer.state, link)
    if group.is_leader:
        inputs.commit(record)

    metrics = Metrics(claim, origin.checkpoint if origin else None, write=group.is_leader)
    policy = SavePolicy(spec, origin.manifest.timings if origin else None, time.monotonic())
    saver = Saver(assignment, record, trainer.state, group.store, policy, metrics.sync, link)
    progress = Progress(first_step=first_step, step=first_step, total_steps=batches.total_steps)
    _announce(assignment, record, origin, progress, group, link)
    if group.is_leader and inputs.stored:
        _mention_new_length(Batches(len(tokens), inputs.stored.spec).total_steps, batches.total_steps, link)
    if not Loop(spec, trainer, tokens, held_out, saver, policy, metrics, progress, group, link).run():
        return Outcome.STOPPED

    if group.is_leader:
        link.set_work_at_stake(not spec.checkpoint.enabled)
        final = saver.committed or (origin.checkpoint if origin else None)
        if spec.export.enabled and final:
            link.charge("exporting")
            link.enter("exporting", "Exporting the model.")
            _persist(
                partial(export.publish, assignment, record, final, base, model.adapter_config, link.tick),
                link,
            )
        link.charge(None)
        link.event("finish", f"Finished at step {progress.step}.", step=progress.step)
    return Outcome.FINISHED


def _persist(write_export: Callable[[], None], link: Link) -> None:
    """As with the last save, there is nothing better to do than to wait for the volume to heal."""
    while True:
        try:
            write_export()
        except OSError as error:
            message = f"The export failed and will be tried again. {files.explain(error)}"
            link.set_trouble(Trouble.SAVE_FAILING, message)
            link.event("saveFailed", message)
            link.set_work_at_stake(False)
            link.pause(RETRY_SECONDS)
        else:
            link.set_trouble(Trouble.SAVE_FAILING, None)
            return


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


def _open(data: TokenizedData, assignment: Assignment, link: Link) -> Tokens:
    return Tokens(resume.await_file(assignment.run_folder / data.path, link))


def _find_origin(
    assignment: Assignment, record: RunRecord, batches: Batches, group: Group, link: Link
) -> resume.Origin | None:
    link.enter("loading", "Verifying the newest checkpoint.")
    origin = resume.find(assignment, record, group, link) if record.spec.checkpoint.enabled else None
    if origin and origin.manifest.step > batches.total_steps:
        raise BadInput(
            f"spec.training: the run is already at step {origin.manifest.step}, past the "
            f"{batches.total_steps} steps now asked for. Raise epochs or maxSteps, or choose a new folder."
        )
    recorded = origin.manifest.threads if origin and origin.manifest.ranks == group.size else None
    torch.set_num_threads(choose_threads(assignment, recorded))
    return origin


def _announce(
    assignment: Assignment,
    record: RunRecord,
    origin: resume.Origin | None,
    progress: Progress,
    group: Group,
    link: Link,
) -> None:
    pids = group.gather(os.getpid())
    link.begin_training(progress)
    if not group.is_leader:
        return
    device = group.device.type
    begins = f"resumes from step {progress.step}" if origin else "starts at step 0"
    ranks = f"{group.size} {device.upper()} rank{'s' * (group.size > 1)}"
    link.event(
        "start",
        f"Attempt {assignment.attempt} {begins} of {progress.total_steps}, on {ranks}.",
        origin.checkpoint.status(origin.manifest) if origin else None,
        attempt=assignment.attempt,
        step=progress.step,
        totalSteps=progress.total_steps,
        workers=[{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
        threads=torch.get_num_threads(),
        rows=record.rows,
        precision=str(build.compute_dtype(record.spec, device)).removeprefix("torch."),
    )


def _mention_new_length(before: int, now: int, link: Link) -> None:
    if before != now:
        message = f"The length changed from {before} to {now} steps; the schedule follows the new length."
        link.event("length", message, before=before, totalSteps=now)
