"""The `start` event, which tells where an attempt begins and what it runs on."""

import os
import time

import torch

from steadytune.protocol import Event, Progress
from steadytune.store.record import RunRecord
from steadytune.text import step_range
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.origin import Origin
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment


def announce(
    assignment: Assignment,
    record: RunRecord,
    own: Origin | None,
    progress: Progress,
    details: dict[str, object],
    agents: Agents,
    group: Group,
    link: Link,
) -> None:
    """Collective. From here on the heartbeats carry `progress`."""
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
    place = f" in {own.source.describe()}" if own and own.memory else ""
    facts = {
        "attempt": assignment.attempt,
        "step": step,
        "totalSteps": total,
        **({"source": own.source} if own else {}),
        "nodes": len(agents.members),
        "agents": [{"node": node, "pid": member.pid} for node, member in enumerate(agents.members)],
        "workers": [{"rank": rank, "pid": pid} for rank, pid in enumerate(pids)],
        "threads": torch.get_num_threads(),
        "transport": transport,
        "rows": record.rows,
        "shortcuts": record.shortcuts and record.shortcuts.plain(),
        **details,
    }
    message = f"Attempt {assignment.attempt} {begins} of {total}{place}, on {ranks}."
    link.send(
        event=Event(time=time.time(), type="start", message=message, details=facts),
        checkpoint=own.checkpoint.status(own.manifest) if own and not own.memory else None,
        origin=own and own.snapshot,
    )
    if last := progress.lost_until_step:
        message = f"The job has lost {step_range(step + 1, last)}, and repeats that work."
        link.event("stepsLost", message, firstStep=step + 1, lastStep=last)
    if warning:
        link.event("warning", warning)
