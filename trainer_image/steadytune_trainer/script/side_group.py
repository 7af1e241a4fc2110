"""The ranks of a script, connected beside the process groups that it makes and destroys itself."""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from steadytune_trainer.ranks.rendezvous import AgentStore
from steadytune_trainer.runtime.group import TIMEOUT, Ranks
from steadytune_trainer.runtime.wire import Assignment

T = TypeVar("T")


class SideGroup(Ranks):
    """torch does not know of it, so its functions for objects cannot serve."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment, torch.device("cpu"))
        self._store = AgentStore.connect(assignment)
        self._gloo: Any = dist.ProcessGroupGloo(self._store, self.rank, self.size, TIMEOUT)

    def broadcast(self, value: object = None) -> Any:
        data = _packed(value if self.is_leader else None)
        size = int(self.sum(len(data) * self.is_leader)[0])
        data = data if self.is_leader else _buffer(size)
        self._gloo.broadcast([data]).wait()
        return pickle.loads(data.numpy().data)

    def gather(self, value: T) -> list[T]:
        data = _packed(value)
        size = int(max(self.sum(*(len(data) * (rank == self.rank) for rank in range(self.size)))))
        padded, parts = _buffer(size), [_buffer(size) for _ in range(self.size)]
        padded[: len(data)] = data
        self._gloo.allgather([parts], [padded]).wait()
        return [pickle.loads(part.numpy().data) for part in parts]

    def sum(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._gloo.allreduce([tensor]).wait()
        return tensor.tolist()


def _packed(value: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _buffer(size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device="cpu")  # The script may have set another default.
