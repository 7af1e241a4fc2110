"""An objective turns the log-probabilities of a micro-batch into its loss."""

from typing import Protocol

import torch

from steadytune_trainer.data.batches import Indices
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.model.forward import LogProbs


class Objective(Protocol):
    """A step's loss is a mean: the sum over all ranks and micro-batches, divided by the number of terms.

    So neither the number of ranks nor `microBatchTokens` changes what a step means.
    """

    def count_terms(self, tokens: Tokens, examples: Indices) -> int: ...

    def summed_loss(self, log_probs: LogProbs, expected_gradient: float) -> torch.Tensor:
        """`expected_gradient` is what the backward pass will hand to the result."""
        ...
