"""The loss from the last hidden states, for the trained tokens alone and a chunk of logits at a time.

Logits are by far the largest activation. Each chunk's gradient is worked out with its loss, so none is kept
for the backward pass and none is computed twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
"""The smallest chunks whose matrix products still run at full speed."""


def plain_head(model: PreTrainedModel) -> nn.Linear | None:
    """None for a head with an adapter, a quantized one, or one with layers of its own."""
    head = model.get_output_embeddings()
    return head if type(head) is nn.Linear else None


def cap_of(model: PreTrainedModel) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def logits_of(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cap: float | None
) -> torch.Tensor:
    """Outside autograd. The probe before step 1 checks that these are the model's own."""
    logits = nn.functional.linear(hidden, weight, bias)
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


@contextmanager
def replaced(model: PreTrainedModel, by: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """The model returns what `by` makes of the head's input. That happens inside FSDP's hooks."""
    head, inputs = plain_head(model), []
    assert head

    def intercept(_: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        inputs.append(arguments[0])
        return arguments[0][..., :0, :].detach()

    with (
        head.register_forward_pre_hook(intercept),
        model.register_forward_hook(lambda *_: by(inputs.pop()), prepend=True),
    ):
        yield


def summed_loss(
    model: PreTrainedModel, hidden: torch.Tensor, targets: torch.Tensor, factor: float
) -> torch.Tensor:
    """Its backward pass gives the gradient of `factor` times the loss, whatever gradient it is handed."""
    head = plain_head(model)
    assert head
    apply: Callable[..., torch.Tensor] = _Loss.apply
    learning = torch.is_grad_enabled()
    return apply(hidden, head.weight, head.bias, targets, cap_of(model), factor if learning else None)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        cap: float | None,
        factor: float | None,
    ) -> torch.Tensor:
        wanted = zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        of_hidden, of_weight, of_bias = context.gradients = [
            torch.zeros_like(each) if needed and each is not None and factor is not None else None
            for each, needed in wanted
        ]
        total = torch.zeros((), dtype=torch.float32, device=hidden.device)
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            logits, chosen = logits_of(hidden[rows], weight, bias, cap), targets[rows, None]
            slope = 1 - (logits.float() / cap).square() if cap and factor is not None else None
            scores = logits.log_softmax(-1, dtype=torch.float32)
            del logits
            total -= scores.gather(1, chosen).sum()
            if factor is None:
                continue
            scores.exp_()
            scores.scatter_(1, chosen, scores.gather(1, chosen) - 1)
            # Scaled before it is rounded, or fp16 would lose the small ones.
            gradient = scores.mul_(factor if slope is None else slope.mul_(factor)).to(hidden.dtype)
            if of_hidden is not None:
                of_hidden[rows] = gradient @ weight
            if of_weight is not None:
                of_weight.addmm_(gradient.T, hidden[rows])
            if of_bias is not None:
                of_bias += gradient.sum(0)
            del scores, gradient
        return total

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *gradients, None, None, None
