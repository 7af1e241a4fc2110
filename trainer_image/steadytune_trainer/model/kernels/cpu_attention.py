"""Plain causal attention within each example, as one operator of a compiled graph on a CPU.

It keeps the kernel's log-sum-exp, so that the backward pass need not compute the attention again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def suits(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    plain = not any(options.get(name) for name in ("dropout", "sliding_window", "softcap"))
    return plain and query.is_cpu and query.shape[-1] == value.shape[-1]


def _examples(edges: Tensor, *by_head: Tensor) -> Iterator[tuple[Tensor, ...]]:
    lengths = edges.diff().tolist()
    return zip(*(each.split(lengths, dim=2) for each in by_head), strict=True)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    """The kernel's results lie in memory token by token, and so do these."""
    by_token = [each.transpose(1, 2) for each in parts]
    return (torch.cat(by_token, dim=1) if parts[1:] else by_token[0]).contiguous().transpose(1, 2)


def _joined_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


@torch.library.custom_op("steadytune::attend_on_cpu", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, scale: float | None) -> list[Tensor]:
    """The output and the log-sum-exp. Like the inputs, they begin with (1, heads, tokens)."""
    found = (_flash(*each, 0.0, True, scale=scale) for each in _examples(edges, query, key, value))
    return [_join(parts) for parts in zip(*found, strict=True)]


@torch.library.custom_op("steadytune::attend_on_cpu_backward", mutates_args=())
def _gradients(tensors: list[Tensor], edges: Tensor, scale: float | None) -> list[Tensor]:
    """Of the output's gradient, the three inputs and the two results."""
    found = (_flash_backward(*each, 0.0, True, scale=scale) for each in _examples(edges, *tensors))
    return [_join(parts) for parts in zip(*found, strict=True)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.scale = inputs[4]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    *tensors, edges = ctx.saved_tensors
    return *_gradients([gradients[0], *tensors], edges, ctx.scale), None, None


attend.register_fake(lambda query, *_: [_joined_like(query), _joined_like(query[..., 0], torch.float32)])
_gradients.register_fake(lambda tensors, *_: [_joined_like(each) for each in tensors[1:4]])
attend.register_autograd(_backward, setup_context=_remember)
