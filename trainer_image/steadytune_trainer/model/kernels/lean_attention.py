"""Attention with sinks or a cap that keeps no scores, only each query's log-sum-exp.

A sink is one more term in the softmax's sum. So it shrinks a kernel's output, and raises its log-sum-exp.
Given those two in place of its own, the kernel's backward pass finds the true weights and gradients.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from steadytune_trainer.model.kernels import blocked_attention
from steadytune_trainer.model.kernels.blocked_attention import Settings

GROUPS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""Older versions of torch take grouped keys and values without being told."""
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@dataclass(frozen=True)
class EachExample:
    """Computes example by example, on any device. All tensors are (1, heads, tokens, ...)."""

    lengths: list[int]
    settings: Settings
    seed: Tensor | None
    """Of the dropout, on the host."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the output and the log-sum-exp."""
        with seeded(self.seed, inputs[0]):
            return joined([self._forward(*each) for each in self._examples(inputs)])

    def backward(self, gradient: Tensor, kept: Sequence[Tensor]) -> list[Tensor]:
        """`kept` are the inputs and the results of `forward`."""
        with seeded(self.seed, gradient):
            return joined([self._backward(*each) for each in self._examples([gradient, *kept])])

    def _examples(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(each.split(self.lengths, dim=2) for each in tensors), strict=True)

    def _forward(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        if self._has_kernel(query, value):
            return cpu_flash(query, key, value, 0.0, True, scale=self.settings.scale)
        return blocked_attention.forward(query, key, value, self.settings)

    def _backward(self, gradient: Tensor, *kept: Tensor) -> Any:
        if self._has_kernel(kept[0], kept[2]):
            return cpu_flash_backward(gradient, *kept, 0.0, True, scale=self.settings.scale)
        return blocked_attention.backward(gradient, list(kept), self.settings)

    def _has_kernel(self, query: Tensor, value: Tensor) -> bool:
        dropout, window, _, cap = self.settings
        plain = not (dropout or cap) and query.shape[2] <= (window or query.shape[2])
        return plain and query.is_cpu and query.shape[-1] == value.shape[-1]


@dataclass(frozen=True)
class WholeRow:
    """Computes the same with CUDA's variable-length kernel, which has no cap and no dropout."""

    edges: Tensor
    longest: int
    settings: Settings

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        output, log_sums, _ = torch.ops.torch_attn._varlen_attn(
            *map(_by_token, inputs), *self._layout, self.settings.scale, self._window, **GROUPS
        )
        return [output.transpose(0, 1)[None], log_sums[None]]

    def backward(self, gradient: Tensor, kept: Sequence[Tensor]) -> list[Tensor]:
        *tensors, log_sums = gradient, *kept
        no_random_state = torch.zeros(2, dtype=torch.uint64, device=gradient.device)
        found = torch.ops.torch_attn._varlen_attn_backward(
            *map(_by_token, tensors),
            log_sums[0].contiguous(),
            *self._layout,
            no_random_state,
            self.settings.scale,
            self._window,
        )
        return [each.transpose(0, 1)[None] for each in found]

    @property
    def _layout(self) -> tuple[Tensor, Tensor, int, int, bool]:
        """The edges and the longest example, for queries and for keys, and that it is causal."""
        return self.edges, self.edges, self.longest, self.longest, True

    @property
    def _window(self) -> list[int]:
        return [self.settings.window - 1 if self.settings.window else -1, 0]


def attend(
    kernel: EachExample | WholeRow, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    """Takes (1, heads, tokens, width) and a sink for each head, and returns (1, tokens, heads, width)."""
    output: Tensor = _Attend.apply(kernel, sinks, query, key, value)  # type: ignore[no-untyped-call]
    return output


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, kernel: EachExample | WholeRow, sinks: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        output, log_sums = kernel.forward(inputs)
        if sinks is not None:
            margin = log_sums - sinks.float()[:, None]
            output.mul_(margin.sigmoid()[..., None])
            log_sums = log_sums - torch.nn.functional.logsigmoid(margin)
        context.kernel = kernel
        context.save_for_backward(sinks, *inputs, output, log_sums)
        return output.transpose(1, 2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *kept = context.saved_tensors
        gradient, (output, log_sums), of_sinks = gradient.contiguous().transpose(1, 2), kept[3:], None
        if context.needs_input_grad[1]:
            shares = (sinks.float()[:, None] - log_sums).exp()
            of_sinks = -(shares * (gradient.float() * output).sum(-1)).sum((0, 2)).to(sinks.dtype)
        return None, of_sinks, *context.kernel.backward(gradient, kept)


def settings_of(options: dict[str, Any]) -> Settings:
    """Reads the arguments that a layer of transformers gives its attention."""
    others = (options.get(name) for name in ("sliding_window", "scaling", "softcap"))
    return Settings(options.get("dropout") or 0.0, *others)


def new_seed(settings: Settings) -> Tensor | None:
    return torch.randint(2**31, (), device="cpu") if settings.dropout else None


@contextmanager
def seeded(seed: Tensor | None, like: Tensor) -> Iterator[None]:
    """Makes dropout on that tensor's device follow from `seed`, and leaves the generators as they were."""
    with torch.random.fork_rng([like.device] if like.is_cuda else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(int(seed))
        yield


def joined(results: list[Sequence[Tensor]]) -> list[Tensor]:
    """Joins each example's results into the row's, which lie in memory token by token as a kernel's do."""
    by_token = ([each.transpose(1, 2) for each in parts] for parts in zip(*results, strict=True))
    return [
        (torch.cat(each, dim=1) if each[1:] else each[0]).contiguous().transpose(1, 2) for each in by_token
    ]


def _by_token(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).contiguous()
