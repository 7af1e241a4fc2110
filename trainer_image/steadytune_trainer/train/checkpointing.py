"""Sets up an attempt's checkpointer, from what the earlier attempts have left in the agents' memory."""

import os
import time
from datetime import UTC, datetime

import torch

from steadytune.status import SaveTimings
from steadytune.store.manifest import Manifest
from steadytune.store.record import RunRecord
from steadytune.store.retention import must_keep
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.checkpointer import Checkpointer
from steadytune_trainer.checkpoint.policy import Failures, SavePolicy, SnapshotPolicy
from steadytune_trainer.checkpoint.snapshot import ShardLayout
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.model.sharded import ShardedModel
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.tiers.ledger import Ledger
from steadytune_trainer.tiers.messages import Begin
from steadytune_trainer.tiers.plan import Tiers
from steadytune_trainer.train.optimizer import Optimizer
from steadytune_trainer.train.starting_point import StartingPoint


def shard_layouts(
    assignment: Assignment, agents: Agents, tiers: Tiers, model: ShardedModel, optimizer: Optimizer
) -> dict[int, ShardLayout]:
    """By rank. With hybrid sharding, a rank has the same slices as its twins, and makes their replicas."""
    state: dict[str, torch.Tensor] = (
        optimizer.state if assignment.launch.spec.checkpoint.enabled else {**model.trainable}
    )
    nodes = agents.sources(tiers.replicas) if model.grid.replicas > 1 else []
    twins = [node * agents.workers + assignment.rank % agents.workers for node in nodes]
    return {rank: ShardLayout(state, optimizer.saved_by(rank)) for rank in [assignment.rank, *twins]}


def start_checkpointer(
    assignment: Assignment,
    record: RunRecord,
    agents: Agents,
    tiers: Tiers,
    layouts: dict[int, ShardLayout],
    grid: Grid,
    start: StartingPoint,
    batches: Batches,
    group: Group,
    link: Link,
) -> Checkpointer:
    """Collective."""
    own = start.own
    if own and own.memory:
        ledger = Ledger(tiers, assignment.attempt, own.snapshot, own.memory.replicated, own.memory.writing)
        if ledger.writing and must_keep(ledger.writing.step, start.scores, assignment.launch.spec):
            ledger.owed = ledger.writing
    else:
        ledger = Ledger(tiers, assignment.attempt)
    if agents.is_first:
        sources, workers = agents.sources(tiers.replicas), agents.workers
        agents.own.begin(
            Begin(
                attempt=assignment.attempt,
                peers=[member.address for member in agents.members],
                ranks=assignment.ranks,
                replicas_of=[node * workers + place for node in sources for place in range(workers)],
                origin=own and own.snapshot,
                writing=ledger.writing,
                base=tiers.base,
            )
        )
    group.sum(0)
    threads = torch.get_num_threads()
    draft = Manifest(
        step=start.step,
        attempt=assignment.attempt,
        time=datetime.now(UTC),
        recipe=record.fingerprints.recipe,
        ranks=assignment.ranks,
        threads=threads,
        timings=SaveTimings(),
        files=[],
        tensors=layouts[assignment.rank].tensors,
    )
    # A pod sees all of its node's cores, whatever its share of them is.
    all_busy = assignment.in_pod or threads * assignment.ranks_on_host >= len(os.sched_getaffinity(0))
    pace = SnapshotPolicy(assignment.launch.spec, start.step, all_busy and group.device.type == "cpu")
    policy = _save_policy(assignment, start, batches)
    return Checkpointer(
        assignment, agents, ledger, layouts, grid.replicas > 1, draft, policy, pace, group, link
    )


def _save_policy(assignment: Assignment, start: StartingPoint, batches: Batches) -> SavePolicy:
    history, own = assignment.history.model_copy(), start.own
    cost, age = own.manifest.timings if own else None, 0.0
    if own and own.memory:
        history.forgive()
        last = assignment.launch.checkpoint or history.last_commit
        cost = last.timings if last else None
        age = max(0, time.time() - last.time.timestamp()) + last.timings.commit_seconds if last else 0
    failures = Failures.of(history, time.time())
    return SavePolicy(assignment.launch.spec, cost, time.monotonic(), batches.steps_per_epoch, failures, age)
