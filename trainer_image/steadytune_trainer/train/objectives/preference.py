"""The losses of preference training, each as its paper gives it for one pair."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from steadytune.spec.preference import Preference
from steadytune_trainer.train.objectives.per_example import PairLogProbs

# A certain response has infinite odds.
_ALMOST_CERTAIN = -1e-7


@dataclass(frozen=True)
class PreferenceObjective:
    settings: Preference

    def margin(self, pair: PairLogProbs) -> torch.Tensor:
        return self.settings.beta_or_default * self._lead(pair)

    def loss(self, pair: PairLogProbs, fields: dict[str, Any]) -> torch.Tensor:
        beta = self.settings.beta_or_default
        if self.settings.loss == "ipo":
            return (self._lead(pair) - 1 / (2 * beta)).square()
        if self.settings.loss == "orpo":
            return -pair.chosen.mean() - beta * logsigmoid(_log_odds(pair.chosen) - _log_odds(pair.rejected))
        return -logsigmoid(self.margin(pair) - self.settings.margin_or_default)  # DPO's margin is 0.

    def _lead(self, pair: PairLogProbs) -> torch.Tensor:
        averaged = self.settings.length_normalized or not self.settings.needs_reference
        chosen, rejected = (
            (tokens.sum() - (reference or 0)) / (len(tokens) if averaged else 1)
            for tokens, reference in (
                (pair.chosen, pair.reference_chosen),
                (pair.rejected, pair.reference_rejected),
            )
        )
        return chosen - rejected


def _log_odds(log_probs: torch.Tensor) -> torch.Tensor:
    mean = log_probs.mean().clamp(max=_ALMOST_CERTAIN)
    return mean - torch.log(-torch.expm1(mean))
