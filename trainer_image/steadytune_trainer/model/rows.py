"""Lays examples out as rows for the model, and scores its predictions."""

import inspect
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from steadytune.store.record import Rows
from steadytune_trainer.data.examples import Example
from steadytune_trainer.model import attention, head

IGNORED = -100
# For a rank that has no example left but must take part in the others' collectives.
FILLER = Example([0, 0], [False, False])


def summed_loss(
    model: PreTrainedModel,
    examples: list[Example],
    rows: Rows,
    device: torch.device,
    chunked: bool = False,
    factor: float = 1,
) -> torch.Tensor:
    """Its `backward()` gives the gradient of `factor` times the loss. Nothing here waits for the device."""
    examples = examples or [FILLER]
    targets = [
        [
            *(
                token if counts else IGNORED
                for token, counts in zip(e.tokens[1:], e.trained[1:], strict=True)
            ),
            IGNORED,
        ]
        for e in examples
    ]
    labels = _lay_out(targets, rows, IGNORED)
    inputs = inputs_of(model, [example.tokens for example in examples], rows, device)
    if chunked:
        return _from_hidden_states(model, inputs, labels.flatten(), device, factor)
    loss = _from_logits(model, inputs, labels, device)
    if loss.requires_grad:
        loss.register_hook(lambda gradient: gradient * factor)
    return loss


def _from_hidden_states(
    model: PreTrainedModel, inputs: dict[str, Any], labels: torch.Tensor, device: torch.device, factor: float
) -> torch.Tensor:
    scored = (labels != IGNORED).nonzero()[:, 0]
    scored, targets = (each.to(device, non_blocking=True) for each in (scored, labels[scored]))

    def score(hidden: torch.Tensor) -> torch.Tensor:
        return head.summed_loss(model, hidden.flatten(0, 1).index_select(0, scored), targets, factor)

    with head.replaced(model, score):
        loss: torch.Tensor = model(**inputs)
    return loss


def _from_logits(
    model: PreTrainedModel, inputs: dict[str, Any], labels: torch.Tensor, device: torch.device
) -> torch.Tensor:
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        scored = (labels != IGNORED).any(dim=0).nonzero()[:, 0]
        scored = scored if len(scored) else torch.tensor([0])
        labels, inputs["logits_to_keep"] = labels[:, scored], scored.to(device, non_blocking=True)
    logits, labels = model(**inputs).logits, labels.to(device, non_blocking=True)
    return cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def _lay_out(sequences: list[list[int]], rows: Rows, padding: int) -> torch.Tensor:
    tensors = [torch.tensor(each) for each in sequences]
    return torch.cat(tensors)[None] if rows == "packed" else pad_sequence(tensors, True, padding)


def inputs_of(
    model: PreTrainedModel, sequences: list[list[int]], rows: Rows, device: torch.device
) -> dict[str, Any]:
    tensors = {"input_ids": _lay_out(sequences, rows, 0)}
    if rows == "packed":
        # transformers keeps packed examples apart by their positions, but only with no mask and no cache.
        tensors["position_ids"] = _lay_out([list(range(len(each))) for each in sequences], rows, 0)
    else:
        tensors["attention_mask"] = _lay_out([[1] * len(each) for each in sequences], rows, 0)
    inputs: dict[str, Any] = {name: each.to(device, non_blocking=True) for name, each in tensors.items()}
    if attention.is_on(model):
        inputs["spans"] = attention.Spans([len(each) for each in sequences], device)
    return inputs | {"use_cache": False}
