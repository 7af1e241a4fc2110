"""Shards a skeleton, and only then gives it weights: each rank reads its own slices, a tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import torch
import torch.distributed as dist
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from steadytune.spec import JobSpec
from steadytune_trainer import memory
from steadytune_trainer.model import layers, lora
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.model.holding import Alone, Sharded, retype
from steadytune_trainer.model.nf4 import Nf4Linear
from steadytune_trainer.model.skeleton import Skeleton, stored_name
from steadytune_trainer.model.slices import local, place_of
from steadytune_trainer.model.split import Exchange, SplitLinear

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LARGE_MODEL_BYTES = 1e9


@dataclass(frozen=True)
class ShardedModel:
    module: PreTrainedModel
    blocks: list[nn.Module]
    trainable: dict[str, nn.Parameter]
    """The sharded weights by their names in a checkpoint. A tied weight is here once."""
    grid: Grid
    mesh: DeviceMesh
    precision: str
    owned: set[str]
    """Of the ranks that hold the same slice of a weight, one owns it: it alone counts it and saves it."""
    partial: list[nn.Parameter]
    """Those of which each tensor-parallel rank computes only a share of the gradient."""
    holding: Alone | Sharded

    def reshard(self) -> None:
        """Call it before the weights change, or the next pass may compute with the old ones."""
        self.holding.release()

    def complete_gradients(self) -> None:
        """Collective, once a step."""
        self.reshard()
        for weight in self.partial:
            if weight.grad is not None:
                dist.all_reduce(local(weight.grad), group=self.mesh.get_group("tensor"))


def precision_of(spec: JobSpec, device_type: str) -> str:
    """A GPU that is only planned for, and is not in this machine, is taken to have bf16."""
    if spec.training.precision != "auto":
        return spec.training.precision
    lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "fp32" if device_type == "cpu" or lacks_bf16 else "bf16"


def sharded_model(
    skeleton: Skeleton,
    spec: JobSpec,
    grid: Grid,
    mesh: DeviceMesh,
    on_progress: Callable[[float], None],
    resuming: bool = False,
) -> ShardedModel:
    """Not collective, but every rank must call it alike. `resuming` leaves the trained weights unset."""
    model, precision = skeleton.module, precision_of(spec, mesh.device_type)
    blocks = list(layers.blocks(model).values())
    _quantize_and_split(skeleton, mesh["tensor"] if grid.tensor > 1 else None)
    if spec.training.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    lora.fuse(model)
    for block in blocks if spec.training.compile else []:
        block.compile(dynamic=True)

    dtype = DTYPES[precision]
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            retype(weight, dtype)
    holding = Alone(skeleton, dtype) if grid.alone else Sharded(skeleton, blocks, grid, mesh, dtype)
    for layer in model.modules():
        if isinstance(layer, Nf4Linear):
            retype(layer.weight, torch.uint8)
    if mesh.device_type == "cpu":
        # Each gathered block would leave holes in the heap, until they added up to the whole model.
        large = sum(each.numel() * each.itemsize for each in model.parameters()) > LARGE_MODEL_BYTES
        memory.return_large_blocks() if large else memory.keep_freed_blocks()
    else:
        # From Hopper on torch prefers cuDNN's attention, which builds a kernel for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    _allocate(model, torch.device(mesh.device_type))
    _fill(skeleton, spec.training.seed, on_progress, resuming)

    trainable = holding.trainable()
    partial = [each for name, each in trainable.items() if layers.inside(name, skeleton.splits.partial)]
    owned = _owned(trainable, grid, mesh.get_rank())
    return ShardedModel(model, blocks, trainable, grid, mesh, precision, owned, partial, holding)


def _quantize_and_split(skeleton: Skeleton, mesh: DeviceMesh | None) -> None:
    model, quantized = skeleton.module, set(skeleton.quantized)
    for name in sorted(quantized | skeleton.splits.layers.keys()):
        layer, split = model.get_submodule(name), skeleton.splits.layers.get(name)
        exchange, is_quantized = Exchange(split, mesh) if split and mesh else None, name in quantized
        if isinstance(layer, LoraLayer):
            if exchange:  # Of the adapter's two matrices, the one that touches the split side.
                half = layer.lora_B if exchange.split.by_output else layer.lora_A
                half["default"] = SplitLinear(half["default"], exchange)
            layer, name = layer.get_base_layer(), f"{name}.base_layer"
        if is_quantized:
            model.set_submodule(name, Nf4Linear(layer, exchange))
        elif exchange:
            model.set_submodule(name, SplitLinear(layer, exchange))


def _allocate(model: nn.Module, device: torch.device) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for weight in model.parameters():
        if not isinstance(weight, DTensor):  # `to_empty` would put a new one in each place of a tied weight.
            empty = nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
            torch.utils.swap_tensors(weight, empty)
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


@torch.no_grad()
def _fill(skeleton: Skeleton, seed: int, on_progress: Callable[[float], None], resuming: bool) -> None:
    model, source = skeleton.module, skeleton.weights
    assert source
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(source.read(layers.plain_name(name)))
    weights = {name: each for name, each in model.named_parameters() if not (resuming and each.requires_grad)}
    total, done = sum(each.numel() for each in weights.values()), 0
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        if ".lora_" in name:
            whole = lora.first_value(stored_name(name), weight.shape, seed)
        else:
            whole = source.read(layers.plain_name(name))
        if isinstance(layer := model.get_submodule(path), Nf4Linear):
            whole = layer.value_of(attribute, whole, weight.device)
        mine = tuple(slice(start, start + size) for start, size in zip(*place_of(weight), strict=True))
        local(weight).copy_(whole[mine])
        done += weight.numel()
        on_progress(done / total)


def _owned(trainable: dict[str, nn.Parameter], grid: Grid, rank: int) -> set[str]:
    weights = trainable.values()
    split = [
        isinstance(each, DTensor) and "tensor" in (each.device_mesh.mesh_dim_names or ()) for each in weights
    ]
    return set(compress(trainable, grid.owned_by(rank, [each.numel() for each in weights], split)))


def tick_on_passes(model: ShardedModel, tick: Callable[[], None]) -> None:
    """So that a slow step is not taken for a hang."""

    def after_forward(_: nn.Module, __: object, output: object) -> None:
        tick()
        hidden = output[0] if isinstance(output, tuple | list) else output
        if isinstance(hidden, torch.Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: tick())

    for block in model.blocks:
        block.register_forward_hook(after_forward)
