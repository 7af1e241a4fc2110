"""The `start` event, which tells where an attempt begins and what it runs on."""

import os

import torch

from steadytune.events import Event, EventType
from steadytune.protocol import Progress
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.model.precision import DTYPES
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.metrics import Metrics
from steadytune_trainer.train.setup.building import BuiltModel
from steadytune_trainer.train.setup.job import ResolvedJob
from steadytune_trainer.train.setup.starting_point import StartingPoint, commit_record
from steadytune_trainer.train.watching.flops import peak_flops


def begin(
    context: Context, agents: Agents, job: ResolvedJob, start: StartingPoint, built: BuiltModel | None
) -> Metrics:
    """Records the run and announces the attempt, once every check has passed. All ranks must call it.

    An attempt that only exports has `built` no model.
    """
    group, own, record, batches = context.group, start.own, job.record, job.batches
    commit_record(context, job, start)
    metrics = Metrics(context, own)
    progress = Progress(first_step=start.step, step=start.step, total_steps=batches.total_steps)
    progress.source, progress.first_loss = own.source if own else None, metrics.resumed_loss
    reached = max(metrics.previous_step, context.assignment.launch.reached_step)
    progress.lost_until_step = reached if reached > start.step else None
    progress.eval_loss = start.scores[-1].loss if start.scores else None
    if group.is_leader:
        progress.data, progress.eval_data = record.train.summary, record.eval.summary if record.eval else None
    details: dict[str, object] = {
        "nodes": len(agents.members),
        "agents": [{"node": node, "pid": member.pid} for node, member in enumerate(agents.members)],
        "rows": record.rows,
        "shortcuts": record.shortcuts and record.shortcuts.plain(),
    }
    precision = own.manifest.loop.precision if own else "fp32"
    if built:
        precision = built.model.precision
        progress.peak_flops = peak_flops(group.device, precision, group.size)
        details |= {
            "layout": built.model.grid.describe(),
            "passes": record.passes and record.passes.plain(),
            "flopsPerStep": built.flops.of_examples(job.tokens, batches.of_epoch()) / batches.steps_per_epoch,
            "peakFlops": progress.peak_flops,
        }
    details["precision"] = str(DTYPES[precision]).removeprefix("torch.")
    _announce(context, own, progress, details)
    if group.is_leader and (stored := job.inputs.stored):
        before = Batches(len(job.tokens), stored.spec, record.train.sizes).total_steps
        now = batches.total_steps
        if before != now:
            message = f"The length changed from {before} to {now} steps; the schedule follows the new length."
            context.link.event(EventType.LENGTH, message, before=before, totalSteps=now)
    return metrics


def _announce(context: Context, own: Origin | None, progress: Progress, details: dict[str, object]) -> None:
    """From here on the heartbeats carry `progress`."""
    assignment, group, link = context.assignment, context.group, context.link
    pids, (transport, warning) = group.gather(os.getpid()), group.transport()
    link.begin_training(progress)
    if not group.is_leader:
        return
    step, total = progress.step, progress.total_steps
    begins = f"resumes from step {step}" if own else f"starts at step {step}"
    ranks = f"{group.size} {group.device.type.upper()} rank{'s' * (group.size > 1)}"
    ranks += f", with {transport}" if group.size > 1 and group.device.type == "cuda" else ""
    nodes, wanted = assignment.launch.spec.nodes, assignment.launch.wanted_nodes or 0
    ranks += f", with {nodes} of the job's {wanted} nodes" if nodes < wanted else ""
    place = f" in {own.source.describe()}" if own and own.in_memory else ""
    facts = {
        "attempt": assignment.attempt,
        "step": step,
        "totalSteps": total,
        **({"source": own.source} if own else {}),
        "workers": [{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
        "threads": torch.get_num_threads(),
        "transport": transport,
        **details,
    }
    message = f"Attempt {assignment.attempt} {begins} of {total}{place}, on {ranks}."
    link.send(
        event=Event.now(EventType.START, message, **facts),
        checkpoint=own.checkpoint.status(own.manifest) if own and not own.in_memory else None,
        origin=own and own.snapshot,
    )
    if lost := progress.describe_lost_steps():
        link.event(EventType.STEPS_LOST, lost, firstStep=step + 1, lastStep=progress.lost_until_step)
    if warning:
        link.warn(warning)
