"""The sizes that memory follows from: of the weights and of a block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from steadytune_trainer.model import layers
from steadytune_trainer.model.kernels import nf4
from steadytune_trainer.model.layers import stored_name
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.runtime.grid import Grid


@dataclass(frozen=True)
class RankMemory:
    """Bytes on one rank's device."""

    weights: int
    optimizer: int
    """Gradients and moments."""
    gathered: int
    """Whole blocks, and their gradients, while they compute."""
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gathered + self.activations


@dataclass(frozen=True)
class Weight:
    name: str
    block: str
    """Empty for the embeddings, the head and whatever else is in no block."""
    shape: list[int]
    split: int | None
    """The dimension that tensor parallelism splits."""
    trained: bool
    quantized: bool

    def items(self, grid: Grid) -> int:
        """Those that one rank computes with."""
        return math.prod(self.shape) // (1 if self.split is None else grid.tensor)

    def computing_bytes(self, grid: Grid, width: int) -> int:
        return nf4.packed_bytes(self.items(grid)) if self.quantized else self.items(grid) * width


def setting(skeleton: Skeleton, *names: str, default: int = 0) -> int:
    """The first of them that the model's configuration has."""
    config = skeleton.module.config.get_text_config()
    values: list[Any] = [getattr(config, name, None) for name in names]
    return next((value for value in values if isinstance(value, int)), default)


def inner_size(skeleton: Skeleton) -> int:
    """Of a block's MLP, or of all the experts that a token goes through."""
    names = "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"
    inner = setting(skeleton, *names, default=4 * setting(skeleton, "hidden_size"))
    return inner * setting(skeleton, "num_experts_per_tok", default=1)


def weights_of(skeleton: Skeleton) -> Iterator[Weight]:
    model = skeleton.module
    blocks = {weight: name for name, block in layers.blocks(model).items() for weight in block.parameters()}
    for name, weight in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        layer, _, half = layers.plain_name(path).partition(".lora_")
        split, dimension = skeleton.splits.layers.get(layer), None
        if split and half in ("", "B.default" if split.by_output else "A.default"):
            dimension = split.dimension(model.get_submodule(path), attribute)
        is_quantized = skeleton.is_quantized(layers.plain_name(name))
        yield Weight(
            stored_name(name),
            blocks.get(weight, ""),
            list(weight.shape),
            dimension,
            weight.requires_grad,
            is_quantized,
        )
