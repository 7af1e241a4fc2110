"""Data parallelism: FSDP, or no wrapper at all where a single rank has the whole model."""

from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from steadytune_trainer.model.layers import trainable_weights
from steadytune_trainer.model.precision import retype
from steadytune_trainer.runtime.grid import Grid


class Fsdp:
    """On a resident grid, frozen weights are never gathered, and trained ones once a step."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        grid: Grid,
        mesh: DeviceMesh,
        dtype: torch.dtype,
        has_adapter: bool,
        trains_only_adapter: bool,
    ) -> None:
        self._model = model
        self._reduces_once = grid.resident or trains_only_adapter
        wrap = partial(
            fully_shard,
            mesh=mesh[("replicas", "shards") if grid.replicas > 1 else "shards"],
            mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32),
            ignored_params={each for each in model.parameters() if grid.resident and not each.requires_grad},
        )
        # All of an adapter goes in one collective, which is cheaper than one for each block.
        units = [model] if grid.resident and has_adapter else [*blocks, model]
        self._units: list[FSDPModule] = []
        for unit in units:
            wrap(unit, reshard_after_forward=not grid.resident and unit is not model)
            assert isinstance(unit, FSDPModule)
            unit.set_reshard_after_backward(not grid.resident, recurse=False)
            self._units.append(unit)

    def trainable(self) -> dict[str, nn.Parameter]:
        return trainable_weights(self._model)

    def before_pass(self, last: bool) -> None:
        for unit in self._units:
            unit.set_requires_gradient_sync(last or not self._reduces_once, recurse=False)
            unit.set_requires_all_reduce(last, recurse=False)

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()


class SingleRank:
    """In 16 bits the model computes on copies, and their gradients are summed in fp32, as under FSDP."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._copies: dict[nn.Parameter, nn.Parameter] = {}
        self._fresh = False

    def trainable(self) -> dict[str, nn.Parameter]:
        """Call it once, when the weights are allocated."""
        weights = trainable_weights(self._model)
        if self._dtype == torch.float32:
            return weights
        for name, copy in weights.items():
            weights[name] = exact = nn.Parameter(copy.detach())
            retype(copy, self._dtype)
            copy.register_post_accumulate_grad_hook(partial(_hand_over, exact))
            self._copies[exact] = copy
        self._model.register_forward_pre_hook(self._refresh)
        return weights

    def before_pass(self, last: bool) -> None:
        """There is nobody to exchange gradients with."""

    def release(self) -> None:
        self._fresh = False

    @torch.no_grad()
    def _refresh(self, *_: object) -> None:
        if not self._fresh:
            torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        self._fresh = True


DataParallel = Fsdp | SingleRank


def _hand_over(exact: nn.Parameter, copy: torch.Tensor) -> None:
    assert copy.grad is not None
    exact.grad = copy.grad.float() if exact.grad is None else exact.grad.add_(copy.grad)
    copy.grad = None
