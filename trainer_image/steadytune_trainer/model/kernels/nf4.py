"""A frozen linear layer in 4 bits, on bitsandbytes' kernels.

Its own `Linear4bit` keeps the scales outside the weight, where FSDP cannot shard them, and cannot be
split for tensor parallelism. The numbers here are those of `Linear4bit` with NF4 and no double quantization.
"""

import importlib
import logging
import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from steadytune_trainer.model.layers import features
from steadytune_trainer.model.parallel.tensor_linear import TensorExchange, add

BLOCK = 64
WHOLE = slice(None), slice(None)


@cache
def kernels() -> Any:
    """Imported on demand, as it takes seconds."""
    # On some CPUs the import would download and run a kernel from the hub, for inference that we never do.
    before = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": before} if before else {})


def packed_bytes(items: int) -> int:
    return 4 * math.ceil(items / BLOCK) + math.ceil(items / 2)


def pack(matrix: torch.Tensor) -> torch.Tensor:
    """The scales and then the codes, as bytes, which no mixed-precision policy would round."""
    codes, state = kernels().quantize_4bit(matrix.float().contiguous(), blocksize=BLOCK, quant_type="nf4")
    return torch.cat([state.absmax.view(torch.uint8), codes.view(-1)])


def unpack(packed: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    packed, items = packed.to(torch.uint8), math.prod(shape)
    scale_bytes = 4 * math.ceil(items / BLOCK)
    scales, codes = packed[:scale_bytes].view(torch.float32), packed[scale_bytes:]
    # As one even row: the CPU kernel takes no other where blocks straddle rows.
    row: torch.Tensor = kernels().dequantize_4bit(
        codes.view(-1, 1),
        kernels().QuantState(scales, (1, 2 * len(codes)), blocksize=BLOCK, quant_type="nf4", dtype=dtype),
    )
    return row.view(-1)[:items].view(shape)


def unpack_stack(packed: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """Unpacks one matrix, or one from each row of `packed`."""
    items = math.prod(shape)
    if packed.ndim == 1:
        return unpack(packed.clone(), shape, dtype)  # A row's scales need not be aligned.
    if items % BLOCK:
        return torch.stack([unpack_stack(each, shape, dtype) for each in packed])
    scales, codes = packed.split([4 * items // BLOCK, items // 2], dim=1)
    as_one = torch.cat([scales.flatten(), codes.flatten()])
    return unpack(as_one, (len(packed) * shape[0], shape[1]), dtype).view(-1, *shape)


def _multiply(
    tensor: torch.Tensor, packed: torch.Tensor, shape: list[int], bounds: list[int], backward: bool
) -> torch.Tensor:
    """`bounds` are those of the rows and then of the columns that are used."""
    matrix = unpack(packed, (shape[0], shape[1]), tensor.dtype)[slice(*bounds[:2]), slice(*bounds[2:])]
    return tensor @ matrix if backward else nn.functional.linear(tensor, matrix)


# If the compiler saw the unpacking, it would do it once and keep the matrix for the backward pass.
_multiply_operator = torch.library.custom_op("steadytune::nf4_multiply", _multiply, mutates_args=())


@_multiply_operator.register_fake
def _product_like(
    tensor: torch.Tensor, packed: torch.Tensor, shape: list[int], bounds: list[int], backward: bool
) -> torch.Tensor:
    start, end = bounds[2:] if backward else bounds[:2]
    return tensor.new_empty(*tensor.shape[:-1], end - start)


class Nf4Linear(nn.Module):
    """Stands in for `layer`, or with an `exchange` for this rank's part of it."""

    def __init__(self, layer: nn.Module, exchange: TensorExchange | None = None) -> None:
        super().__init__()
        inputs, outputs = features(layer)
        self._transposed, self.exchange = isinstance(layer, Conv1D), exchange
        part = self._part = exchange.part(layer) if exchange else WHOLE
        rows, columns = range(outputs)[part[0]], range(inputs)[part[1]]
        # A part that cuts through blocks would get other scales than the whole, so then the whole is kept.
        aligned = len(rows) * inputs % BLOCK == 0 if len(columns) == inputs else len(columns) % BLOCK == 0
        self._kept, self._used = (part, WHOLE) if aligned else (WHOLE, part)
        self._shape = (len(rows), len(columns)) if aligned else (outputs, inputs)
        self._bounds = [
            end for part, n in zip(self._used, self._shape, strict=True) for end in part.indices(n)[:2]
        ]
        size = packed_bytes(math.prod(self._shape))
        self.weight = nn.Parameter(torch.empty(size, device="meta"), requires_grad=False)
        """Bytes, once it is sharded: the FSDP of torch 2.11 takes only floats, and gathers them as such."""
        self.bias = None if layer.bias is None else nn.Parameter(torch.empty(len(rows), device="meta"), False)

    def value_of(self, name: str, original: torch.Tensor, device: torch.device) -> torch.Tensor:
        """What its `weight` or `bias` must hold, given the unquantized layer's."""
        if name == "bias":
            return original[self._part[0]]
        return pack((original.T if self._transposed else original)[self._kept].to(device))

    def matrix(self, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return unpack(packed, self._shape, dtype)[self._used]

    def multiply(self, tensor: torch.Tensor, packed: torch.Tensor, backward: bool) -> torch.Tensor:
        run = _multiply_operator if torch.compiler.is_compiling() else _multiply
        return run(tensor, packed, list(self._shape), self._bounds, backward)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        def product(part: torch.Tensor) -> torch.Tensor:
            return _product(part, self.weight, self)

        if self.exchange:
            return self.exchange.around(product, inputs, self.bias)
        return add(product(inputs), self.bias)


class _Product(torch.autograd.Function):
    """Unpacks again for the backward pass, where autograd would keep every layer's unpacked matrix."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, packed: torch.Tensor, layer: Nf4Linear) -> torch.Tensor:
        context.layer = layer
        context.save_for_backward(packed)
        return layer.multiply(inputs, packed, backward=False)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.layer.multiply(gradient, *context.saved_tensors, backward=True), None, None


_product: Callable[[torch.Tensor, torch.Tensor, Nf4Linear], torch.Tensor] = _Product.apply


def as_quantized(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """The values that `layer` computes with once its `weight` is quantized."""
    stand_in = Nf4Linear(layer)
    matrix = stand_in.matrix(stand_in.value_of("weight", weight, weight.device), torch.float32)
    return matrix.T if isinstance(layer, Conv1D) else matrix
