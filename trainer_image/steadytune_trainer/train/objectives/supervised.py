"""Supervised fine-tuning: the cross-entropy of each trained token."""

import torch

from steadytune_trainer.data.batches import Indices
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.data.tokens.examples import Example
from steadytune_trainer.model.forward import LogProbs


class Supervised:
    metrics = ("tokenAccuracy",)

    def count_terms(self, tokens: Tokens, examples: Indices) -> int:
        return int(tokens.trained_counts[examples].sum())

    def sums(self, log_probs: LogProbs, examples: list[Example], expected_gradient: float) -> torch.Tensor:
        return torch.stack([-log_probs.total(-expected_gradient), log_probs.hits])
