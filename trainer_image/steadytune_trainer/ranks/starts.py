"""The `start` event, which tells where an attempt begins."""

import torch

from steadytune.events import Event, EventType
from steadytune.protocol import Progress
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.ranks.metrics import Metrics
from steadytune_trainer.runtime.context import CommonContext


def first_progress(
    context: CommonContext, own: Origin | None, metrics: Metrics, step: int, total_steps: int | None
) -> Progress:
    reached = max(metrics.previous_step, context.assignment.launch.reached_step)
    return Progress(
        first_step=step,
        step=step,
        total_steps=total_steps,
        source=own.source if own else None,
        first_loss=metrics.resumed_loss,
        lost_until_step=reached if reached > step else None,
    )


def announce(
    context: CommonContext,
    own: Origin | None,
    progress: Progress | None,
    ranks: str,
    pids: list[int],
    details: dict[str, object],
) -> None:
    """`ranks` describes them. Without `progress`, a script starts whose steps we do not know."""
    assignment, link = context.assignment, context.link
    if not context.group.is_leader:
        return
    step, total = (progress.step, progress.total_steps) if progress else (0, None)
    begins = (
        f"resumes from step {step}" if own else f"starts at step {step}" if progress else "runs the script"
    )
    begins += "" if total is None else f" of {total}"
    nodes, wanted = assignment.launch.spec.nodes, assignment.launch.wanted_nodes or 0
    ranks += f", with {nodes} of the job's {wanted} nodes" if nodes < wanted else ""
    place = f" in {own.source.describe()}" if own and own.in_memory else ""
    facts = {
        "attempt": assignment.attempt,
        "step": step,
        **({} if total is None else {"totalSteps": total}),
        **({"source": own.source} if own else {}),
        "workers": [{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
        "threads": torch.get_num_threads(),
        **details,
    }
    message = f"Attempt {assignment.attempt} {begins}{place}, on {ranks}."
    link.send(
        event=Event.now(EventType.START, message, **facts),
        checkpoint=own.checkpoint.status(own.manifest) if own and not own.in_memory else None,
        origin=own and own.snapshot,
    )
    if progress and (lost := progress.describe_lost_steps()):
        link.event(EventType.STEPS_LOST, lost, firstStep=step + 1, lastStep=progress.lost_until_step)
