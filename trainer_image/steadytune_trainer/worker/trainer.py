"""The arithmetic of a step. Every method is collective."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from steadytune.records import digest
from steadytune.spec import JobSpec
from steadytune.store.record import Rows
from steadytune_trainer.checkpoint.read import OPTIMIZER_PREFIX
from steadytune_trainer.data.batches import Batches, Indices, split
from steadytune_trainer.data.examples import Example
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.link import Link
from steadytune_trainer.model.build import ShardedModel
from steadytune_trainer.model.rows import summed_loss
from steadytune_trainer.worker.group import Group


class Diverged(ArithmeticError):
    pass


class Trainer:
    def __init__(
        self, model: ShardedModel, spec: JobSpec, rows: Rows, batches: Batches, group: Group, link: Link
    ) -> None:
        self.model, self.batches = model, batches
        self._spec, self._rows, self._group, self._link = spec, rows, group, link
        weights = list(model.trainable.values())
        groups = [
            {
                "params": [each for each in weights if each.ndim > 1],
                "weight_decay": spec.training.weight_decay,
            },
            {"params": [each for each in weights if each.ndim <= 1], "weight_decay": 0.0},
        ]
        first, second = spec.training.betas
        self._optimizer = torch.optim.AdamW(groups, betas=(first, second), fused=True)
        self.state: dict[str, torch.Tensor] = dict(model.trainable)
        """All that a checkpoint holds. The optimizer's part is made here, so that it can be loaded into."""
        for name, weight in model.trainable.items():
            self._optimizer.state[weight] = {
                "step": torch.zeros((), device=group.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for part, tensor in self._optimizer.state[weight].items():
                self.state[f"{OPTIMIZER_PREFIX}{name}.{part}"] = tensor

    def accumulate(self, tokens: Tokens, step: int) -> tuple[float, int, int]:
        """Returns this rank's summed loss, and the step's trained and total tokens over all ranks."""
        indices = self.batches.examples(step)
        trained = int(tokens.trained_counts[indices].sum())
        total = torch.zeros((), dtype=torch.float64, device=self._group.device)
        self.model.module.train()
        for number, examples in enumerate(self._micro_batches(tokens, indices)):
            torch.manual_seed(int(digest([self._spec.training.seed, step, self._group.rank, number]), 16))
            self._link.enter("forward")
            loss = summed_loss(self.model.module, examples, self._rows, self._group.device)
            self._link.enter("backward")
            # FSDP averages over ranks, and we want their sum.
            (loss * (self._group.size / trained)).backward()
            total += loss.detach()
        return total.item(), trained, int(tokens.lengths[indices].sum())

    def update(self, step: int) -> float:
        """Changes the state, so any snapshot must be complete. Returns the learning rate that it used."""
        self._link.enter("optimizing")
        limit = self._spec.training.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.trainable.values(), limit, foreach=True)
        if not math.isfinite((norm.full_tensor() if isinstance(norm, DTensor) else norm).item()):
            raise Diverged(
                "the gradient is not finite. Start a new run with a lower spec.training.learningRate."
            )
        rate = learning_rate(self._spec, step, self.batches.total_steps)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return rate

    @torch.no_grad()
    def evaluate(self, tokens: Tokens) -> float | None:
        """The loss per trained token, or None if a stop is asked for meanwhile."""
        self.model.module.eval()
        total, size = 0.0, max(self._spec.training.batch_size, self._group.size)
        for start in range(0, len(tokens), size):
            for examples in self._micro_batches(tokens, np.arange(start, min(start + size, len(tokens)))):
                loss = summed_loss(self.model.module, examples, self._rows, self._group.device)
                loss_sum, stop = self._group.sum(loss.item(), self._link.stop_requested)
                if stop:
                    return None
                total += loss_sum
        self.model.reshard()
        if not math.isfinite(total):
            raise Diverged("the evaluation loss is not finite. Lower spec.training.learningRate.")
        return total / int(tokens.trained_counts.sum())

    def _micro_batches(self, tokens: Tokens, indices: Indices) -> Iterator[list[Example]]:
        budget = self._spec.training.micro_batch_tokens
        for batch in split(indices, tokens.lengths, self._group.size, budget, self._rows)[self._group.rank]:
            yield [tokens[index] for index in batch]


def learning_rate(spec: JobSpec, step: int, total_steps: int) -> float:
    """The rate of step `step`, counted from 1. It equals that of transformers' schedulers."""
    done, warmup = step - 1, spec.training.warmup_steps
    if done < warmup:
        return spec.peak_learning_rate * done / warmup
    past = (done - warmup) / max(1, total_steps - warmup)
    shapes = {"constant": 1.0, "linear": 1 - past, "cosine": (1 + math.cos(math.pi * past)) / 2}
    return spec.peak_learning_rate * shapes[spec.training.schedule]
