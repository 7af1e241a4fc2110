"""A Trainer's step as a line of `metrics.jsonl`."""

import time
from typing import Any

import torch
from pydantic.alias_generators import to_camel
from transformers import TrainerCallback

from steadytune_trainer.runtime.group import Ranks
from steadytune_trainer.runtime.link import Link

# Trainer logs these as means since its last log, or under names that are ours.
_NOT_OF_THE_STEP = ("loss", "learning_rate", "grad_norm", "epoch", "step", "time", "samples", "tokens")


class Lines(TrainerCallback):
    def __init__(self, link: Link) -> None:
        self._link = link
        self.begin_step()

    def begin_step(self) -> None:
        self._line: dict[str, Any] = {}
        self._loss: Any = 0.0
        self._tokens: Any = 0
        self._began, self._seconds = time.monotonic(), 0.0

    def add_pass(self, inputs: dict[str, Any], loss: torch.Tensor) -> None:
        """Nothing is read from the GPU before the step's end."""
        self._link.tick()
        self._loss = self._loss + loss.detach().float()
        mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids")
        if isinstance(tokens, torch.Tensor):
            is_padded = isinstance(mask, torch.Tensor) and mask.shape == tokens.shape
            self._tokens = self._tokens + (torch.count_nonzero(mask) if is_padded else tokens.numel())  # type: ignore[arg-type]

    def add_norm(self, norm: Any) -> None:
        if norm is not None:
            self._line["gradNorm"] = norm

    def end_step(self, group: Ranks) -> dict[str, float]:
        """All ranks must call it."""
        loss, tokens = group.sum(float(self._loss), float(self._tokens))
        line = {"loss": loss / group.size} | {name: _plain(value) for name, value in self._line.items()}
        return line | (
            {"tokensPerSecond": round(tokens / self._seconds, 1)} if tokens and self._seconds else {}
        )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (rate := kwargs["optimizer"].param_groups[0].get("lr")) is not None:
            self._line["learningRate"] = float(rate)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._line["epoch"], self._seconds = state.epoch, time.monotonic() - self._began

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._link.tick()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for name, value in kwargs["logs"].items():
            if name not in _NOT_OF_THE_STEP and isinstance(value, int | float):
                self._line["/".join(map(to_camel, name.split("/")))] = value


def _plain(value: Any) -> float:
    number: float = value.item() if hasattr(value, "item") else value
    return number
