"""How the ranks share a model: copies of it, shards within a copy, and tensor parallelism within a shard."""

from dataclasses import dataclass
from typing import Self

from steadytune.errors import BadInput
from steadytune.spec import JobSpec


@dataclass(frozen=True)
class Grid:
    """Ranks are numbered along `tensor` first, so that the busiest traffic stays within a node."""

    replicas: int = 1
    shards: int = 1
    tensor: int = 1
    resident: bool = False
    """Each rank keeps all the weights that it computes with. Only the optimizer's state is sharded."""

    @classmethod
    def of(cls, spec: JobSpec, hybrid: bool = False) -> Self:
        """The layout that the spec names, or the `hybrid` one that `sharding: auto` may choose."""
        hybrid = hybrid or spec.training.sharding == "hybrid"
        tensor, replicas = spec.training.tensor_parallel, spec.nodes if hybrid else 1
        if spec.ranks % tensor:
            raise BadInput(
                f"spec.training.tensorParallel: {tensor} does not divide the job's {spec.ranks} "
                f"rank{'s' * (spec.ranks > 1)} (nodes times processesPerNode). Change one of the three."
            )
        if hybrid and spec.workers_per_node % tensor:
            raise BadInput(
                "spec.training.sharding: hybrid keeps a whole model on each node, but tensorParallel "
                f"{tensor} does not divide the {spec.workers_per_node} there. Choose full, or lower "
                "tensorParallel."
            )
        return cls(replicas, spec.ranks // replicas // tensor, tensor)

    @property
    def data(self) -> int:
        """Among how many a step's examples are shared out."""
        return self.replicas * self.shards

    @property
    def alone(self) -> bool:
        """Whether it runs without FSDP."""
        return self.resident and self.data * self.tensor == 1

    def place(self, rank: int) -> dict[str, int]:
        data, tensor = divmod(rank, self.tensor)
        return {"replicas": data // self.shards, "shards": data % self.shards, "tensor": tensor}

    def owners(self, sizes: list[int]) -> list[int]:
        """The replica that saves each weight. They take turns, so that every node writes its share."""
        loads, owners = [0] * self.replicas, []
        for size in sizes:
            owners.append(loads.index(min(loads)))
            loads[owners[-1]] += size
        return owners

    def owned_by(self, rank: int, sizes: list[int], split: list[bool]) -> list[bool]:
        """Whether the rank saves its slice of each weight. `split` marks the tensor-parallel ones."""
        place = self.place(rank)
        return [
            replica == place["replicas"] and (is_split or place["tensor"] == 0)
            for replica, is_split in zip(self.owners(sizes), split, strict=True)
        ]

    def describe(self) -> str:
        parts = [f"sharded over {self.shards}"] if self.shards > 1 else []
        parts += [f"tensor parallel over {self.tensor}"] if self.tensor > 1 else []
        parts += [f"in {self.replicas} copies"] if self.replicas > 1 else []
        parts += ["with resident weights"] if self.resident and self.shards > 1 else []
        return ", ".join(parts) or "whole on one rank"
