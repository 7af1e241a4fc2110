"""Gives a sharded model its weights. Each rank reads its own slices, a tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from steadytune_trainer.model import dora, layers, lora
from steadytune_trainer.model.kernels import experts, token_rows
from steadytune_trainer.model.kernels.nf4 import Nf4Linear, as_quantized
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.slices import copy_own_slice


class FrozenCache(Protocol):
    """Has this rank's frozen weights from an earlier attempt, or keeps them for a later one."""

    def restore(self, tensors: dict[str, torch.Tensor]) -> bool: ...
    def keep(self, tensors: dict[str, torch.Tensor]) -> None: ...


def allocate(model: nn.Module, device: torch.device) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for weight in model.parameters():
        if not isinstance(weight, DTensor):  # `to_empty` would put a new one in each place of a tied weight.
            empty = nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
            torch.utils.swap_tensors(weight, empty)
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


@torch.no_grad()
def fill_frozen(
    skeleton: Skeleton, seed: int, on_progress: Callable[[float], None], cache: FrozenCache | None
) -> None:
    """The trained weights become NaN, so that no step can succeed unless they are given values."""
    model = skeleton.module
    stored = model.state_dict().keys()
    buffers = {name: each for name, each in model.named_buffers() if name in stored}
    weights = {name: each for name, each in model.named_parameters() if not each.requires_grad}
    for weight in model.parameters():
        if weight.requires_grad:
            weight.fill_(torch.nan)
    if cache and cache.restore(buffers | weights):
        return
    for name, buffer in buffers.items():
        buffer.copy_(skeleton.files.read(layers.plain_name(name)))
    _read(skeleton, weights, seed, on_progress)
    if cache:
        cache.keep(buffers | weights)


@torch.no_grad()
def fill_trained(
    skeleton: Skeleton, state: Mapping[str, torch.Tensor], seed: int, on_progress: Callable[[float], None]
) -> None:
    """Gives the trained weights in `state` their first values: the base model's, or a new adapter's."""
    names = (name for name, each in skeleton.module.named_parameters() if each.requires_grad)
    _read(skeleton, {name: state[layers.stored_name(name)] for name in names}, seed, on_progress)


def _read(
    skeleton: Skeleton, weights: Mapping[str, torch.Tensor], seed: int, on_progress: Callable[[float], None]
) -> None:
    model = skeleton.module
    total, done = sum(each.numel() for each in weights.values()), 0
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        if dora.MAGNITUDE in name:
            whole = _first_magnitude(skeleton, name.partition(dora.MAGNITUDE)[0], weight.device)
        elif ".lora_" in name:
            whole = lora.first_value(layers.stored_name(name), weight.shape, seed)
        elif name.endswith(token_rows.SUFFIX):
            whole = skeleton.first_token_rows(name)
        else:
            whole = skeleton.files.read(layers.plain_name(name), weight.dtype)
        if isinstance(layer := model.get_submodule(path), Nf4Linear):
            whole = layer.value_of(attribute, whole, weight.device)
        elif skeleton.is_quantized(layers.plain_name(name)):
            whole = experts.packed(layer, whole, weight.device)
        copy_own_slice(weight, whole)
        done += weight.numel()
        on_progress(done / total)


def _first_magnitude(skeleton: Skeleton, path: str, device: torch.device) -> torch.Tensor:
    layer, matrix = skeleton.files.model.get_submodule(path), skeleton.files.read(f"{path}.weight").to(device)
    matrix = as_quantized(layer, matrix) if path in skeleton.quantized else matrix
    return dora.row_norms(matrix.T if isinstance(layer, Conv1D) else matrix)
