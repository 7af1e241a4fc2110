"""The objective that a spec asks for."""

from dataclasses import dataclass, replace

import torch

from steadytune.spec import JobSpec
from steadytune_trainer.data.tokens.examples import Example
from steadytune_trainer.train.objectives import Objective
from steadytune_trainer.train.objectives.per_example import Loss, PerExample
from steadytune_trainer.train.objectives.preference import PreferenceObjective
from steadytune_trainer.train.objectives.supervised import Supervised


def objective_of(spec: JobSpec, own: Loss | None) -> Objective:
    if spec.preference:
        built_in = PreferenceObjective(spec.preference)
        return PerExample(own or built_in.loss, built_in.margin)
    return PerExample(own) if own else Supervised()


@dataclass(frozen=True)
class _MadeUp:
    values: torch.Tensor

    @property
    def hits(self) -> torch.Tensor:
        return self.per_token().new_zeros(())

    def total(self, expected_gradient: float) -> torch.Tensor:
        return self.values.sum()

    def per_token(self) -> torch.Tensor:
        return self.values


def try_out(objective: Objective, spec: JobSpec, example: Example, device: torch.device) -> None:
    """With no model, so that a slip in the user's function shows before it is part of a recipe."""
    if spec.preference and spec.preference.needs_reference:
        example = replace(example, reference=(-1.0, -1.0))
    values = torch.full((sum(example.trained),), -1.0, device=device, requires_grad=True)
    objective.sums(_MadeUp(values), [example], 1)
