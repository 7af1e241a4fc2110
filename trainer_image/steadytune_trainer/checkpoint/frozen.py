"""Keeps a rank's frozen weights in its agent's memory, cast and quantized, so that a restart reads none."""

import mmap
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import torch

from steadytune.events import EventType
from steadytune.records import digest
from steadytune.status.job import Trouble
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.runtime.slices import local, place_of
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.shard_file import hash_of

Tensors = dict[str, torch.Tensor]
_ALIGNMENT = 64


class FrozenWeights:
    def __init__(self, context: Context, agents: Agents, recipe: str) -> None:
        assignment, link = context.assignment, context.link
        self._assignment, self._agents, self._recipe, self._link = assignment, agents, recipe, link
        self._shard = m.ShardId(snapshot=m.BASE, rank=assignment.rank)

    def restore(self, tensors: Tensors) -> bool:
        agents = self._agents
        copy = agents.members[agents.node].inventory.copy_of(self._shard)
        if not (copy and copy.note.label == self._label(tensors)):
            return False
        if not agents.own.is_intact(self._shard):
            message = f"Rank {self._shard.rank}'s frozen weights in memory are damaged and are read again"
            self._link.event(EventType.DAMAGED, f"{message}: {m.MISMATCH}.", tier="memory")
            return False
        with Path(copy.path).open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for live, kept in _pairs(tensors, memory):
            live.copy_(kept)
            self._link.tick()
        return True

    def keep(self, tensors: Tensors) -> None:
        """Without memory for them, they are simply read again."""
        assignment, agent = self._assignment, self._agents.own
        facts = {"shard": self._shard, "ranks": assignment.ranks, "bytes": sum(map(_room, tensors.values()))}
        if not facts["bytes"]:
            return
        if path := agent.reserve(m.Reserve(attempt=assignment.attempt, kind=m.Kind.BASE, **facts)).path:
            with Path(path).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
            for live, kept in _pairs(tensors, memory):
                kept.copy_(live)
                self._link.tick()
            xxh3, label = hash_of([memoryview(memory)]), self._label(tensors)
            agent.seal(m.Sealed(note=m.Note(xxh3=xxh3, time=datetime.now(UTC), label=label, **facts)))
        else:
            self._link.set_trouble(
                Trouble.MEMORY_TIER_DROPPED,
                "A node has no free memory for the frozen weights, so a restart reads them from the volume. "
                "Raise spec.resources.limits.memory and requests.memory.",
            )

    def _label(self, tensors: Tensors) -> str:
        """Tensor parallelism gives ranks different slices of the same shape, so its size counts too."""
        slices = [
            [name, str(each.dtype), each.device.type, *place_of(each)] for name, each in tensors.items()
        ]
        spec = self._assignment.job
        return digest([self._recipe, self._assignment.ranks, spec.training.tensor_parallel, slices])


def _room(tensor: torch.Tensor) -> int:
    return -(-local(tensor).nbytes // _ALIGNMENT) * _ALIGNMENT


def _pairs(tensors: Tensors, memory: mmap.mmap) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each slice, and its place in the slot."""
    start = 0
    for tensor in tensors.values():
        if items := (live := local(tensor)).numel():
            yield live, torch.frombuffer(memory, dtype=live.dtype, count=items, offset=start).view(live.shape)
        start += _room(tensor)
