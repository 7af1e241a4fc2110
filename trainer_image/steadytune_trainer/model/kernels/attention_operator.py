"""Attention within each example as one operator, since a compiled graph cannot hold a loop over them.

Plain attention on a CPU keeps its log-sum-exp for the backward pass. Any other is computed again there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as capped_attention_forward

from steadytune_trainer.model.kernels import example_attention

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality).add(
    torch.DispatchKey.ADInplaceOrView
)
_SETTINGS = "Tensor edges, Tensor? seed, float dropout, int? window, float? scale, float? cap"


def attend(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, **options: Any) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width). `edges` are on the host."""
    dropout = options.get("dropout") or 0.0
    seed = torch.randint(2**31, (), device="cpu") if dropout else None
    settings = (options.get(name) for name in ("sliding_window", "scaling", "softcap"))
    output: Tensor = _forward([query, key, value], edges, seed, dropout, *settings)[0]
    return output.transpose(1, 2)


def _is_plain(
    inputs: list[Tensor], dropout: float, window: int | None, scale: object, cap: float | None
) -> bool:
    query, _, value = inputs[:3]
    return not (dropout or window or cap) and query.is_cpu and query.shape[-1] == value.shape[-1]


def _by_example(kernel: Any, tensors: list[Tensor], edges: Tensor, scale: float | None) -> list[Tensor]:
    """The kernel's results lie in memory token by token, and so do these."""
    examples = zip(*(each.split(edges.diff().tolist(), dim=2) for each in tensors), strict=True)
    results = zip(*(kernel(*each, 0.0, True, scale=scale) for each in examples), strict=True)
    by_token = ([each.transpose(1, 2) for each in parts] for parts in results)
    return [
        (torch.cat(each, dim=1) if each[1:] else each[0]).contiguous().transpose(1, 2) for each in by_token
    ]


def _replay(inputs: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any) -> Tensor:
    query, key, value = inputs
    groups = query.shape[1] // key.shape[1]
    layer = SimpleNamespace(num_key_value_groups=groups, head_dim=query.shape[-1], training=True)
    options = dict(zip(("dropout", "sliding_window", "scaling", "softcap"), settings, strict=True))
    eager = capped_attention_forward if options["softcap"] else None
    with torch.random.fork_rng([query.device] if query.is_cuda else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(int(seed))
        output = example_attention.attend(layer, eager, query, key, value, edges.diff().tolist(), **options)
    return output.contiguous().transpose(1, 2)


@torch.library.custom_op(
    "steadytune::attend", mutates_args=(), schema=f"(Tensor[] qkv, {_SETTINGS}) -> Tensor[]"
)
def _forward(inputs: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any) -> list[Tensor]:
    """Returns the output and, for plain attention, the log-sum-exp."""
    if _is_plain(inputs, *settings):
        return _by_example(_flash, inputs, edges, scale=settings[2])
    return [_replay(inputs, edges, seed, *settings)]


@torch.library.custom_op(
    "steadytune::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] kept, {_SETTINGS}) -> Tensor[]",
)
def _backward(
    gradient: Tensor, kept: list[Tensor], edges: Tensor, seed: Tensor | None, *settings: Any
) -> Any:
    if _is_plain(kept, *settings):
        return _by_example(_flash_backward, [gradient, *kept], edges, scale=settings[2])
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
    return [output, _by_token(output, dtype=torch.float32)] if _is_plain(inputs, *settings) else [output]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, edges, seed, *ctx.settings = inputs
    ctx.save_for_backward(edges, seed, *tensors, *(output if len(output) > 1 else []))


def _gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    edges, seed, *kept = ctx.saved_tensors
    return _backward(gradients[0], kept, edges, seed, *ctx.settings), *[None] * 6


_backward.register_fake(lambda _, kept, *__: [_by_token(each, each.shape[-1]) for each in kept[:3]])
_forward.register_autograd(_gradients, setup_context=_remember)
