"""Log-probabilities from the last hidden states, of trained tokens alone and a chunk of logits at a time.

Logits are by far the largest activation, so none is kept for the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from steadytune_trainer.model import layers
from steadytune_trainer.model.kernels.token_rows import rows_of

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
"""The smallest chunks whose matrix products still run at full speed."""
GPU_TILE_ROWS = 128


def plain_head(model: PreTrainedModel) -> nn.Linear | None:
    """None for a head with an adapter, a quantized one, or one with layers of its own."""
    head = layers.head(model)
    return head if type(head) is nn.Linear else None


def cap_of(model: PreTrainedModel) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def _uncapped(hidden: torch.Tensor, head: nn.Linear) -> torch.Tensor:
    logits = nn.functional.linear(hidden, head.weight, head.bias)
    if rows := rows_of(head):
        logits.index_copy_(-1, rows.tokens, rows.logits(hidden, head.bias))
    return logits


def logits_of(hidden: torch.Tensor, head: nn.Linear, cap: float | None) -> torch.Tensor:
    """Outside autograd. The probe before step 1 checks that these are the model's own."""
    logits = _uncapped(hidden, head)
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


@dataclass
class ChunkedLogProbs:
    model: PreTrainedModel
    hidden: torch.Tensor
    targets: torch.Tensor
    fused: "Scorer | None" = None
    """The compiled form of `score`."""
    hits: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.hits = torch.zeros((), device=self.hidden.device)

    def total(self, expected_gradient: float) -> torch.Tensor:
        """Each chunk's gradient is worked out with its value, so no logit is computed twice."""
        head = plain_head(self.model)
        assert head
        apply: Callable[..., torch.Tensor] = _Total.apply
        expected = expected_gradient if torch.is_grad_enabled() else None
        rows = rows_of(head)
        return apply(
            self.hidden,
            head.weight,
            head.bias,
            rows.weight if rows else None,
            head,
            self.targets,
            cap_of(self.model),
            expected,
            self.fused,
            self.hits,
        )

    def per_token(self) -> torch.Tensor:
        """Each token's gradient is known only in the backward pass, which computes the logits again."""
        head, cap = plain_head(self.model), cap_of(self.model)
        assert head

        def of_chunk(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits = _uncapped(hidden, head)
            logits = (logits / cap).tanh() * cap if cap else logits
            return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")

        size = _chunk_rows(head.weight)
        chunks = zip(self.hidden.split(size), self.targets.split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def _chunk_rows(weight: torch.Tensor, fused: bool = False) -> int:
    """On a GPU they fill whole tiles, and the fused loss takes twice as many in less memory."""
    rows = max(1, CHUNK_LOGITS[weight.device.type] // len(weight))
    return (rows - rows % GPU_TILE_ROWS or rows) * (1 + fused) if weight.is_cuda else rows


Scorer = Callable[[torch.Tensor, torch.Tensor, float | None, torch.Tensor], tuple[torch.Tensor, ...]]


def score(
    logits: torch.Tensor, targets: torch.Tensor, cap: float | None, factor: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The targets' summed log-probabilities, how many are the likeliest, and the loss's gradient times
    `factor`. Only for the compiler, which makes one kernel of it that keeps nothing in fp32.
    """
    scores = logits.float()
    if cap:
        scores = (scores / cap).tanh()
        factor, scores = factor * (1 - scores.square()), scores * cap
    hits, scores = count_hits(scores, targets), scores.log_softmax(-1)
    is_target = torch.arange(scores.shape[1], device=scores.device) == targets[:, None]
    gradient = (scores.exp() - is_target.float()) * factor
    return scores.gather(1, targets[:, None]).sum(), hits, gradient.to(logits.dtype)


def count_hits(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """By the largest value, which is found several times faster than its place."""
    return (logits.gather(1, targets[:, None])[:, 0] >= logits.amax(-1)).sum()


def _score_in_place(
    logits: torch.Tensor, targets: torch.Tensor, cap: float | None, factor: float | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """As `score`, in as little memory as separate kernels allow. These logits are already capped."""
    slope = 1 - (logits.float() / cap).square() if cap and factor is not None else None
    scores, chosen, dtype = logits.log_softmax(-1, dtype=torch.float32), targets[:, None], logits.dtype
    hits = count_hits(logits, targets)
    del logits
    total = scores.gather(1, chosen).sum()
    if factor is None:
        return total, hits, None
    scores.exp_()
    scores.scatter_(1, chosen, scores.gather(1, chosen) - 1)
    # Scaled before it is rounded, or fp16 would lose the small ones.
    return total, hits, scores.mul_(factor if slope is None else slope.mul_(factor)).to(dtype)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        token_rows: torch.Tensor | None,
        head: nn.Linear,
        targets: torch.Tensor,
        cap: float | None,
        expected_gradient: float | None,
        fused: Scorer | None,
        hits: torch.Tensor,
    ) -> torch.Tensor:
        """It adds to `hits`. The three weights are those of `head`."""
        context.expected_gradient = expected_gradient
        factor = None if expected_gradient is None else -expected_gradient
        wanted = zip((hidden, weight, bias, token_rows), context.needs_input_grad, strict=False)
        of_hidden, of_weight, of_bias, of_token_rows = context.gradients = [
            torch.zeros_like(each) if needed and each is not None and factor is not None else None
            for each, needed in wanted
        ]
        total = torch.zeros((), dtype=torch.float32, device=hidden.device)
        size = _chunk_rows(weight, fused is not None and factor is not None)
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            gradient: torch.Tensor | None
            # A graph for any number of rows does not cover a single one.
            if fused and factor is not None and len(targets[rows]) > 1:
                scale = torch.full_like(total, factor)
                value, found, gradient = fused(
                    logits_of(hidden[rows], head, None), targets[rows].clone(), cap, scale
                )
            else:
                value, found, gradient = _score_in_place(
                    logits_of(hidden[rows], head, cap), targets[rows], cap, factor
                )
            total += value
            hits += found
            if gradient is None:
                continue
            if of_bias is not None:
                of_bias += gradient.sum(0)
            if trained := rows_of(head):
                of_their_logits = gradient.index_select(1, trained.tokens)
                gradient.index_fill_(1, trained.tokens, 0)
                if of_token_rows is not None:
                    of_token_rows.addmm_(of_their_logits.T, hidden[rows])
            if of_hidden is not None:
                of_hidden[rows] = gradient @ weight
                if trained:
                    of_hidden[rows].addmm_(of_their_logits, trained.weight)
            if of_weight is not None:
                of_weight.addmm_(gradient.T, hidden[rows])
            del gradient
        return total

    @staticmethod
    def backward(context: Any, handed: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        # By a tensor, as CUDA would multiply by a number's reciprocal, and the ratio might miss 1.
        ratio = handed / torch.full_like(handed, context.expected_gradient)
        return *(None if each is None else each.mul_(ratio) for each in gradients), *[None] * 6
