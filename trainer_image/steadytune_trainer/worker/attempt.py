"""One attempt on one rank: prepare, resume, train, export."""

import os
import time
from functools import partial

import torch
import transformers

from steadytune.errors import BadInput
from steadytune.protocol import Outcome, Progress
from steadytune.status import Trouble
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint import resume
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.saver import Saver
from steadytune_trainer.data.batches import Order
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
    link.enter("connecting", "Connecting the ranks.")
    link.on_dump = partial(dump_flight_recorder, claim.path / f"rank-{assignment.rank}.collectives.json")
    if spec.training.deterministic:
        torch.use_deterministic_algorithms(True)
    group = Group(assignment)
    if spec.gpus_per_node and group.device.type == "cpu":
        message = "spec.resources asks for GPUs, but torch sees none and trains on the CPU. Check spec.image."
        link.set_trouble(Trouble.GPUS_UNUSED, message)

    link.enter("preparing")
    inputs = Inputs(assignment, link) if group.is_leader else None
    record: RunRecord = group.from_leader(lambda: inputs.prepare())  # type: ignore[union-attr]
    tokens = Tokens(resume.await_file(claim.folder.path / record.train.path, link))
    held_out = record.eval and Tokens(resume.await_file(claim.folder.path / record.eval.path, link))
    order = Order(len(tokens), spec)

    link.enter("loading", "Verifying the newest checkpoint.")
    origin = resume.find(assignment, record, group, link) if spec.checkpoint.enabled else None
    first_step = origin.manifest.step if origin else 0
    if first_step > order.total_steps:
        raise BadInput(
            f"spec.training: the run is already at step {first_step}, past the {order.total_steps} steps "
            "that epochs or maxSteps now ask for. Raise it, or choose a new folder."
        )
    same_layout = origin and origin.manifest.ranks == group.size
    torch.set_num_threads(choose_threads(assignment, origin.manifest.threads if origin and same_layout else None))

    link.enter("loading", "Loading the base model.", step=first_step)
    base, _ = source.fetch(spec.model, assignment.root, record.model.commit)
    model = build.sharded_model(base, spec, group.mesh, link.tick)
    if record.rows is None:
        link.enter("probing", "Checking whether examples can share a row.")
        record.rows = rows.choose(model, tokens, group)
    trainer = Trainer(model, spec, record.rows, order, group, link)
    if origin:
        link.enter("loading", f"Loading the checkpoint at step {first_step}.")
        resume.load(origin, trainer.state, link)
    if inputs:
        inputs.commit(record)

    pids = group.gather(os.getpid())
    metrics = Metrics(claim, origin and origin.checkpoint, write=group.is_leader)
    policy = SavePolicy(spec, origin and origin.manifest.timings, time.monotonic())
    saver = Saver(assignment, record, trainer.state, group.store, policy, metrics.sync, link)
    progress = link.heartbeat.progress = Progress(first_step=first_step, step=first_step, total_steps=order.total_steps)
    progress.time = link.time
    link.set_work_at_stake(True)
    if group.is_leader:
        link.event(
            "start",
            f"Attempt {claim.number} {f'resumes from step {first_step}' if origin else 'starts at step 0'} "
            f"of {order.total_steps} on {group.size} {group.device.type.upper()} rank{'s' * (group.size > 1)}.",
            origin and origin.checkpoint.status(origin.manifest),
            attempt=claim.number,
            step=first_step,
            totalSteps=order.total_steps,
            workers=[{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
            threads=torch.get_num_threads(),
            rows=record.rows,
            precision=str(build.compute_dtype(spec, group.device.type)).removeprefix("torch."),
        )

    loop = Loop(spec, trainer, tokens, held_out, saver, policy, metrics, progress, group, link)
    if not loop.run():
        return Outcome.STOPPED
    if group.is_leader:
        link.set_work_at_stake(not spec.checkpoint.enabled)
        if spec.export.enabled:
            link.charge("exporting")
            link.enter("exporting", "Exporting the model.")
            final = saver.committed or (origin and origin.checkpoint)
            assert final
            export.publish(assignment, record, final, base, model.adapter_config, link.tick)
        link.charge(None)
        link.event("finish", f"Finished at step {order.total_steps}.", step=order.total_steps)
    return Outcome.FINISHED
