"""Trains the rows of a few tokens in the embeddings and the head, and leaves the other rows frozen.

The rows have the name and the meaning of PEFT's trainable tokens, so an export loads there. PEFT itself
would copy the whole matrix in each pass.
"""

from collections.abc import Sequence

import torch
from torch import nn

MODULE, WEIGHT = "token_adapter", "trainable_tokens_delta"
SUFFIX = f".{MODULE}.{WEIGHT}"


class TokenRows(nn.Module):
    tokens: torch.Tensor
    places: torch.Tensor
    """For each token of the vocabulary, its row here; or -1."""

    def __init__(self, tokens: Sequence[int], shape: torch.Size) -> None:
        super().__init__()
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(tokens), shape[1], device="meta"))
        places = torch.full((shape[0],), -1)
        places[list(tokens)] = torch.arange(len(tokens))
        self.register_buffer("tokens", torch.tensor(tokens), persistent=False)
        self.register_buffer("places", places, persistent=False)

    @property
    def weight(self) -> torch.Tensor:
        """They take the place of the frozen rows, whatever PEFT's name says."""
        return self.trainable_tokens_delta

    def logits(self, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return nn.functional.linear(hidden, self.weight, None if bias is None else bias[self.tokens])


def install(model: nn.Module, names: Sequence[str], tokens: Sequence[int]) -> None:
    """Layers that share their weight share the rows."""
    by_weight: dict[torch.Tensor, TokenRows] = {}
    for layer in map(model.get_submodule, names):
        assert isinstance(layer, nn.Embedding | nn.Linear)
        layer.add_module(MODULE, by_weight.setdefault(layer.weight, TokenRows(tokens, layer.weight.shape)))
        layer.register_forward_hook(_embed if isinstance(layer, nn.Embedding) else _score)


def rows_of(layer: nn.Module) -> TokenRows | None:
    return getattr(layer, MODULE, None)


def _embed(layer: nn.Module, inputs: tuple[torch.Tensor], frozen: torch.Tensor) -> torch.Tensor:
    rows: TokenRows = getattr(layer, MODULE)
    places = rows.places[inputs[0]]
    trained = nn.functional.embedding(places.clamp(min=0), rows.weight)
    scale = getattr(layer, "embed_scale", 1)  # Gemma's layer scales what it looks up.
    trained = trained * (scale.to(trained.dtype) if isinstance(scale, torch.Tensor) else scale)
    return torch.where(places[..., None] >= 0, trained, frozen)


def _score(layer: nn.Module, inputs: tuple[torch.Tensor], frozen: torch.Tensor) -> torch.Tensor:
    rows: TokenRows = getattr(layer, MODULE)
    return frozen.index_copy_(-1, rows.tokens, rows.logits(inputs[0], getattr(layer, "bias", None)))
