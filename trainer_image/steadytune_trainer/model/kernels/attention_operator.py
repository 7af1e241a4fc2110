"""Attention within each example as one operator, since a compiled graph cannot hold a loop over them.

Attention with a cap, and plain attention on a CPU, keep their log-sum-exp for the backward pass. Any other is
computed again there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from steadytune_trainer.model.kernels import example_attention, lean_attention
from steadytune_trainer.model.kernels.blocked_attention import Settings

_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality).add(
    torch.DispatchKey.ADInplaceOrView
)
_SETTINGS = "Tensor edges, Tensor? seed, float dropout, int? window, float? scale, float? cap"


def attend(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, **options: Any) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width). `edges` are on the host."""
    settings = lean_attention.settings_of(options)
    output: Tensor = _forward([query, key, value], edges, lean_attention.new_seed(settings), *settings)[0]
    return output.transpose(1, 2)


def _is_lean(
    inputs: list[Tensor], dropout: float, window: int | None, scale: object, cap: float | None
) -> bool:
    query, _, value = inputs[:3]
    return bool(cap) or (not (dropout or window) and query.is_cpu and query.shape[-1] == value.shape[-1])


def _lean(edges: Tensor, seed: Tensor | None, *settings: Any) -> lean_attention.EachExample:
    return lean_attention.EachExample(edges.diff().tolist(), Settings(*settings), seed)


def _replay(inputs: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any) -> Tensor:
    query, key, value = inputs
    groups = query.shape[1] // key.shape[1]
    layer = SimpleNamespace(num_key_value_groups=groups, head_dim=query.shape[-1], training=True)
    options = dict(zip(("dropout", "sliding_window", "scaling", "softcap"), settings, strict=True))
    with lean_attention.seeded(seed, query):
        output = example_attention.attend(layer, None, query, key, value, edges.diff().tolist(), **options)
    return output.contiguous().transpose(1, 2)


@torch.library.custom_op(
    "steadytune::attend", mutates_args=(), schema=f"(Tensor[] qkv, {_SETTINGS}) -> Tensor[]"
)
def _forward(inputs: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any) -> list[Tensor]:
    """Returns the output and, where it is kept, the log-sum-exp."""
    if _is_lean(inputs, *settings):
        return _lean(edges, seed, *settings).forward(inputs)
    return [_replay(inputs, edges, seed, *settings)]


@torch.library.custom_op(
    "steadytune::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] kept, {_SETTINGS}) -> Tensor[]",
)
def _backward(
    gradient: Tensor, kept: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any
) -> Any:
    if _is_lean(kept, *settings):
        return _lean(edges, seed, *settings).backward(gradient, kept)
    with _with_autograd():
        inputs = [each.detach().requires_grad_() for each in kept]
        found = torch.autograd.grad(_replay(inputs, edges, seed, *settings), inputs, gradient)
    return [each.transpose(1, 2).contiguous().transpose(1, 2) for each in found]


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Inside an operator, torch has turned it off."""
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    # No enclosing recomputation may take these tensors for its own.
    own = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)
    with torch._C._ForceDispatchKeyGuard(included, excluded - _AUTOGRAD), torch.enable_grad(), own:
        yield


def _by_token(like: Tensor, *width: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(1, like.shape[2], like.shape[1], *width, dtype=dtype).transpose(1, 2)


@_forward.register_fake
def _results_like(inputs: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any) -> list[Tensor]:
    output = _by_token(inputs[0], inputs[2].shape[-1])
    return [output, _by_token(output, dtype=torch.float32)] if _is_lean(inputs, *settings) else [output]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, edges, seed, *ctx.settings = inputs
    ctx.save_for_backward(edges, seed, *tensors, *(output if len(output) > 1 else []))


def _gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    edges, seed, *kept = ctx.saved_tensors
    return _backward(gradients[0], kept, edges, seed, *ctx.settings), *[None] * 6


_backward.register_fake(lambda _, kept, *__: [_by_token(each, each.shape[-1]) for each in kept[:3]])
_forward.register_autograd(_gradients, setup_context=_remember)
