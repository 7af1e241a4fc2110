"""Turns 8-bit and 4-bit floats and their scales into plain numbers.

Each value is the product of a code and its scale in fp32, rounded once, as transformers has it.
"""

import math

import torch
from torch import nn

Block = tuple[int, int]
"""The rows and columns that share a scale."""
CHUNK_ITEMS = 1 << 18
"""So many values are in fp32 at a time, few enough to stay in the processor's cache."""
_FP4_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def find_block(shape: list[int], scales: list[int], declared: list[Block]) -> Block | None:
    """Returns the block that scales of this shape cover, or None if they do not fit the weight.

    Only a size that config.json declares can tell where blocks end if the last one is cut short.
    """
    grid = _grid(scales, len(shape))
    if len(shape) < 2 or len(grid) != len(shape) or 0 in (*grid, *shape):
        return None
    if grid[:-2] != shape[:-2] and math.prod(grid) > 1:
        return None
    rows, columns = shape[-2:]
    for height, width in declared:
        if grid[-2:] == [math.ceil(rows / height), math.ceil(columns / width)]:
            return height, width
    if rows % grid[-2] or columns % grid[-1]:
        return None
    return rows // grid[-2], columns // grid[-1]


def result_type(scale_type: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Returns the smallest type that loses nothing more than `wanted` would."""
    if scale_type in _EXPONENT_TYPES:  # A power of two adds no digits.
        return torch.bfloat16
    return wanted if wanted and wanted.is_floating_point else torch.float32


def dequantize(codes: torch.Tensor, scales: torch.Tensor, block: Block, result: torch.Tensor) -> None:
    """Fills `result`, a matrix or a stack of them. With FP4, it is twice as wide as `codes`."""
    *stack, rows, columns = result.shape
    height, width = block
    grid = _grid(list(scales.shape), codes.ndim)
    scales = scales.reshape(grid).expand(*stack, *grid[-2:]).reshape(-1, *grid[-2:])
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    step, padding = max(1, CHUNK_ITEMS // columns), -columns % width
    matrices, outputs = codes.view(len(scales), rows, -1), result.view(-1, rows, columns)
    for matrix, own_scales, output in zip(matrices, scales, outputs, strict=True):
        factors = own_scales.float()
        for start in range(0, rows, step):
            values = _decode(matrix[start : start + step])
            if padding:
                values = nn.functional.pad(values, (0, padding))
            block_rows = torch.arange(start, start + len(values)) // height
            values.view(len(values), -1, width).mul_(factors[block_rows, :, None])
            output[start : start + step] = values[:, :columns]


def _grid(scales: list[int], dimensions: int) -> list[int]:
    """Returns the scales' shape in the weight's dimensions. A flat list has one for each row or expert."""
    if len(scales) < 2 or math.prod(scales) == 1:
        return [math.prod(scales)] + [1] * (dimensions - 1)
    return scales


def _decode(codes: torch.Tensor) -> torch.Tensor:
    """Returns rows of codes as a new matrix in fp32. A table of all bytes is faster than torch's own cast."""
    if codes.itemsize > 1:
        return codes.to(torch.float32, copy=True)
    every_byte = torch.arange(256, dtype=torch.uint8)
    if codes.dtype in _FP4_TYPES:
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
        halves = torch.stack([every_byte % 16, every_byte // 16], dim=1)
        table = torch.cat([magnitudes, -magnitudes])[halves.int()].view(torch.int64).flatten()
    else:
        table = every_byte.view(codes.dtype).float()
    found = table.index_select(0, codes.view(torch.uint8).flatten().int())
    return found.view(torch.float32).view(len(codes), -1)
