"""A linear layer that tensor-parallel ranks share.

Its weight is a DTensor, so FSDP and checkpoints know where each slice lies. It computes on plain tensors:
DTensor would work out, and cache, the sharding of every operation anew for each length of a packed row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.pytorch_utils import Conv1D

from steadytune_trainer.model.layers import features

Operation = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Split:
    by_output: bool
    """Each rank computes some of the outputs. Otherwise each takes some of the inputs."""
    paired: bool
    """Its neighbour is split to match, so what passes between the two stays in parts."""

    def dimension(self, layer: nn.Module, weight: str) -> int | None:
        """Along which the layer's `weight` or `bias` is cut."""
        if weight == "bias":
            return 0 if self.by_output else None
        return int(self.by_output == isinstance(layer, Conv1D))


@dataclass(frozen=True)
class TensorExchange:
    """The collectives around a split layer."""

    split: Split
    mesh: DeviceMesh

    def part(self, layer: nn.Module) -> tuple[slice, slice]:
        """This rank's outputs and inputs."""
        size, rank = features(layer)[self.split.by_output] // self.mesh.size(), self.mesh.get_local_rank()
        mine = slice(rank * size, (rank + 1) * size)
        return (mine, slice(None)) if self.split.by_output else (slice(None), mine)

    def around(self, product: Operation, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.split.by_output:
            outputs = add(product(_both(inputs, _keep, self._sum)), bias)
            return outputs if self.split.paired else _both(outputs, self._gather, self._take)
        inputs = inputs if self.split.paired else _both(inputs, self._take, self._gather)
        return add(_both(product(inputs), self._sum, _keep), bias)

    def for_outputs(self, whole: torch.Tensor) -> torch.Tensor:
        """Of a vector with a value for each of the layer's outputs, the part for those that it returns."""
        return _both(whole, self._take, self._gather) if self.split.by_output and self.split.paired else whole

    def gathered(self, own: torch.Tensor) -> torch.Tensor:
        """Of a vector with a value for each output that this rank computes, the whole. It has no gradient."""
        return self._gather(own) if self.split.by_output else own

    def row_sums(self, own: torch.Tensor) -> torch.Tensor:
        """From sums over the rows of this rank's part of the matrix, those of the whole matrix."""
        return self._gather(own) if self.split.by_output else self._sum(own)

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=self.mesh.get_group())
        return tensor

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.mesh.size())]
        dist.all_gather(parts, tensor.contiguous(), group=self.mesh.get_group())
        return torch.cat(parts, dim=-1)

    def _take(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.chunk(self.mesh.size(), dim=-1)[self.mesh.get_local_rank()].contiguous()


def add(outputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return outputs if bias is None else outputs + bias


def _keep(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor)


class _Both(torch.autograd.Function):
    """One operation in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, forward: Operation, backward: Operation) -> torch.Tensor:
        context.operation = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.operation(gradient), None, None


_both: Callable[[torch.Tensor, Operation, Operation], torch.Tensor] = _Both.apply


class SplitLinear(nn.Module):
    """Stands in for a layer whose weights are still on the meta device."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, layer: nn.Module, exchange: TensorExchange) -> None:
        super().__init__()
        self.exchange, self._transposed = exchange, isinstance(layer, Conv1D)
        for name in ("weight", "bias"):
            weight = getattr(layer, name)
            if weight is not None and (dimension := exchange.split.dimension(layer, name)) is not None:
                spread = distribute_tensor(weight, exchange.mesh, [Shard(dimension)], src_data_rank=None)
                weight = nn.Parameter(spread, weight.requires_grad)
            self.register_parameter(name, weight)

    def matrix(self) -> torch.Tensor:
        """This rank's part, with a row for each output."""
        assert isinstance(self.weight, DTensor)
        return self.weight.to_local().T if self._transposed else self.weight.to_local()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        assert isinstance(self.weight, DTensor)
        weight = self.weight.to_local()
        bias = self.bias.to_local() if isinstance(self.bias, DTensor) else self.bias
        return self.exchange.around(
            lambda part: part @ (weight if self._transposed else weight.T), inputs, bias
        )
