"""Attention within each example of a packed row, so that its cost follows the examples and not the row.

transformers builds no mask for an implementation that it does not know. As for FlashAttention, the layer's
arguments then say all there is to say: the scale, the sliding window and the cap.
"""

import sys
from collections.abc import Callable
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

SDPA, EAGER = "example_sdpa", "example_eager"
_OURS = {"sdpa": SDPA, "eager": EAGER}
# On an A10, L4, L40S or RTX card, torch does not train the widths between these with FlashAttention.
_HEAD_WIDTHS = {*range(8, 193, 8), *range(232, 257, 8)}
_Attention = Callable[..., tuple[torch.Tensor, Any]]


class Spans:
    """Where the examples lie in a row. The model hands it on to its attention layers as `spans`."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
        self.windows: set[int | None] = set()
        """The sliding windows that layers have asked for."""


def is_supported(model: PreTrainedModel) -> bool:
    """By the architecture's own word. The probe before step 1 checks it."""
    known = model.config._attn_implementation in _OURS
    return known and model._supports_flash_attn and model._supports_attention_backend


def is_on(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation in _OURS.values()


def switch(model: PreTrainedModel, on: bool) -> None:
    names = _OURS if on else {ours: stock for stock, ours in _OURS.items()}
    if name := names.get(model.config._attn_implementation):
        model.config._attn_implementation = name


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    spans: Spans | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    spans = spans or Spans([query.shape[2]], query.device)
    window, eager = options.get("sliding_window"), layer.config._attn_implementation == EAGER
    spans.windows.add(window)
    if not (eager or options.get("dropout")) and has_kernel(query, value):
        return _in_one_kernel(query, key, value, spans, window, options.get("scaling")), None
    stock: _Attention = _eager_of(layer) if eager else sdpa_attention_forward
    if query.is_cuda and not eager:
        # With grouped heads in fp32, or before Ampere, CUDA falls back on a kernel that keeps every score.
        key, value = (_ungrouped(each, query.shape[1]) for each in (key, value))
        layer = SimpleNamespace(is_causal=getattr(layer, "is_causal", True))  # It has no groups left.
    parts = zip(*(each.split(spans.lengths, dim=2) for each in (query, key, value)), strict=True)
    outputs = [stock(layer, *part, _mask(part[0], window, eager), **options)[0] for part in parts]
    return torch.cat(outputs, dim=1) if outputs[1:] else outputs[0], None


def has_kernel(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and width == value.shape[-1]
        and width in _HEAD_WIDTHS
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _in_one_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: Spans,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
    key, value = (_ungrouped(each, query.shape[1]) for each in (key, value))  # torch 2.11 takes no groups.
    longest = max(spans.lengths)
    reach = window - 1 if window and window < longest else -1
    output = varlen_attn(
        query, key, value, spans.edges, spans.edges, longest, longest, scale=scale, window_size=(reach, 0)
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def _ungrouped(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """Keys or values for each of the query's heads, which are its second dimension."""
    first, groups, *rest = tensor.shape
    return tensor[:, :, None].expand(first, groups, heads // groups, *rest).flatten(1, 2)


def _eager_of(layer: nn.Module) -> _Attention:
    """Each architecture has its own, which knows of its caps and sinks."""
    modules = (sys.modules[each.__module__] for each in type(layer).__mro__)
    found: _Attention = next(filter(None, (getattr(m, "eager_attention_forward", None) for m in modules)))
    return found


def _mask(query: torch.Tensor, window: int | None, additive: bool) -> torch.Tensor | None:
    """None is causal to `sdpa_attention_forward`, which then has its fastest kernels."""
    length = query.shape[2]
    if not additive and length <= (window or length):
        return None
    seen = (
        torch.ones(length, length, dtype=torch.bool, device=query.device)
        .tril_()
        .triu_(1 - (window or length))
    )
    mask = query.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(query.dtype).min) if additive else seen
    return mask[None, None]


for _name in _OURS.values():
    AttentionInterface.register(_name, _attend)
