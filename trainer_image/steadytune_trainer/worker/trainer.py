"""The arithmetic of a step. Every method is collective."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from steadytune.records import digest
from steadytune.spec import JobSpec
from steadytune.store.manifest import LossScale
from steadytune.store.record import Rows
from steadytune_trainer.data.batches import Batches, Indices, split, token_budget
from steadytune_trainer.data.examples import Example
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.link import Link
from steadytune_trainer.model.build import ShardedModel, tick_on_passes
from steadytune_trainer.model.rows import summed_loss
from steadytune_trainer.worker.group import Group
from steadytune_trainer.worker.optimizer import Optimizer, learning_rate

FIRST_LOSS_SCALE = 2.0**14
CALM_STEPS = 1000
"""After so many steps without an overflow, the loss scale doubles."""


class Diverged(ArithmeticError):
    pass


@dataclass(frozen=True)
class Pass:
    """What a step's forward and backward passes found."""

    loss_sum: float
    """This rank's share."""
    trained_tokens: int
    tokens: int
    gradient_norm: float


class Trainer:
    def __init__(
        self,
        model: ShardedModel,
        optimizer: Optimizer,
        loss_scale: LossScale | None,
        spec: JobSpec,
        rows: Rows,
        batches: Batches,
        group: Group,
        link: Link,
        chunked_loss: bool = False,
    ) -> None:
        self.model, self.batches = model, batches
        self._spec, self._rows, self._group, self._link = spec, rows, group, link
        self._optimizer = optimizer
        self._loss = partial(summed_loss, model.module, rows=rows, device=group.device, chunked=chunked_loss)
        self._budget = token_budget(spec, model.grid.resident and group.device.type == "cpu")
        self.loss_scale = (
            (loss_scale or LossScale(value=FIRST_LOSS_SCALE)) if model.precision == "fp16" else None
        )
        # Tensor-parallel ranks see the same examples, with the same dropout, and the first speaks for all.
        self._share, place = divmod(group.rank, model.grid.tensor)
        self._speaks = place == 0
        tick_on_passes(model, link.tick)

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1

    def accumulate(self, tokens: Tokens, step: int) -> Pass:
        """In fp16, a step that overflows is taken again at half the loss scale, so no example is skipped."""
        indices = self.batches.examples(step)
        trained = int(tokens.trained_counts[indices].sum())
        while True:
            # FSDP averages over ranks, and we want their sum.
            loss = self._backward(tokens, indices, step, self._scale * self.model.grid.data / trained)
            norm = self._optimizer.gradient_norm() / self._scale
            if math.isfinite(norm):
                return Pass(loss.item() * self._speaks, trained, int(tokens.lengths[indices].sum()), norm)
            if self._scale <= 1:
                fix = "spec.training.precision bf16, or " if self.loss_scale else ""
                raise Diverged(
                    f"the gradient is not finite. Start a new run with {fix}a lower "
                    "spec.training.learningRate."
                )
            self._optimizer.forget_gradients()
            self.loss_scale = LossScale(value=self._scale / 2)

    def _backward(self, tokens: Tokens, indices: Indices, step: int, weight: float) -> torch.Tensor:
        """The summed loss. Nothing here waits for the device."""
        total = torch.zeros((), dtype=torch.float64, device=self._group.device)
        self.model.module.train()
        micro_batches = self._micro_batches(tokens, indices)
        for number, examples in enumerate(micro_batches):
            torch.manual_seed(int(digest([self._spec.training.seed, step, self._share, number]), 16))
            self.model.holding.before_pass(last=number == len(micro_batches) - 1)
            self._link.enter("forward")
            loss = self._loss(examples, factor=weight)
            self._link.enter("backward")
            loss.backward()
            total += loss.detach()
        self.model.complete_gradients()
        return total

    def update(self, step: int, gradient_norm: float) -> float:
        """Changes the state, so any snapshot must be complete. Returns the learning rate that it used."""
        self._link.enter("optimizing")
        rate = learning_rate(self._spec, step, self.batches.total_steps)
        self._optimizer.step(rate, gradient_norm, self._scale)
        if self.loss_scale:
            doubles, calm = divmod(self.loss_scale.calm_steps + 1, CALM_STEPS)
            self.loss_scale = LossScale(value=self._scale * 2**doubles, calm_steps=calm)
        return rate

    @torch.no_grad()
    def evaluate(self, tokens: Tokens) -> float | None:
        """The loss per trained token, or None if a stop is asked for meanwhile."""
        self.model.module.eval()
        total, size = 0.0, max(self._spec.training.batch_size, self.model.grid.data)
        for start in range(0, len(tokens), size):
            batch = self._micro_batches(tokens, np.arange(start, min(start + size, len(tokens))))
            loss = torch.stack([self._loss(examples) for examples in batch]).double().sum().item()
            loss_sum, stop = self._group.sum(loss * self._speaks, self._link.stop.requested)
            if stop:
                self.model.reshard()
                return None
            total += loss_sum
        self.model.reshard()
        if not math.isfinite(total):
            raise Diverged("the evaluation loss is not finite. Lower spec.training.learningRate.")
        return total / int(tokens.trained_counts.sum())

    def _micro_batches(self, tokens: Tokens, indices: Indices) -> list[list[Example]]:
        mine = split(indices, tokens.lengths, self.model.grid.data, self._budget, self._rows)[self._share]
        return [[tokens[index] for index in batch] for batch in mine]
