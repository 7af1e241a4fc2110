"""Tokens that the base model lacks. A new token's rows start as the mean of those that its text had."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from steadytune.errors import BadInput
from steadytune.store.record import BaseModelId, NewToken
from steadytune_trainer.model import layers

Pieces = dict[int, list[int]]


class Vocabulary(NamedTuple):
    """What a job's tokens ask of the embeddings and the head. The fields are as in `BaseModelId`."""

    pieces: Pieces
    token_rows: list[int] | None

    @classmethod
    def of_run(cls, model: BaseModelId) -> "Vocabulary":
        return cls(model.added_tokens or {}, model.token_rows)


def add(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[NewToken]) -> Pieces:
    """Returns, by the id of each token that is new, the tokens that its text had."""
    if not tokens:
        return {}
    known, texts = tokenizer.get_vocab(), [each.content for each in tokens]
    pieces = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts if text not in known}
    if blank := [text for text, own in pieces.items() if not own]:
        raise no_text(blank[0])
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    tokenizer.add_tokens([AddedToken(**dict(each)) for each in tokens if each.content not in added])
    ids = tokenizer.get_vocab()
    return {ids[text]: own for text, own in pieces.items()}


def of_texts(texts: Sequence[str] | None) -> list[NewToken]:
    """`spec.model.addTokens`. They are not special, or decoding would drop what the model learns to write."""
    if blank := [text for text in texts or () if not text.strip()]:
        raise no_text(blank[0])
    return [NewToken(content=text) for text in texts or ()]


def no_text(text: str) -> BadInput:
    return BadInput(f"spec.model.addTokens: {text!r} is no text to this tokenizer. Remove it.")


def layers_of(model: PreTrainedModel) -> list[str]:
    """Those with a row for each token."""
    ends = model.get_input_embeddings(), layers.head(model)
    return [name for name, each in model.named_modules() if each in ends]


def grow(model: PreTrainedModel, pieces: Pieces) -> None:
    """For a model that has no weights yet. Many have spare rows, which are then enough."""
    if (size := max(pieces, default=0) + 1) > len(model.get_input_embeddings().weight):  # type: ignore[arg-type]
        model.resize_token_embeddings(size, mean_resizing=False)


def grown(stored: torch.Tensor, pieces: Pieces) -> torch.Tensor:
    missing = max(0, max(pieces) + 1 - len(stored))
    rows = torch.cat([stored, stored.new_zeros(missing, *stored.shape[1:])])
    for token, own in pieces.items():
        rows[token] = stored[own].float().mean(0)
    return rows
