"""Lays examples out as rows for the model, and scores its predictions."""

import inspect
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from steadytune.store.record import Rows
from steadytune_trainer.data.examples import Example
from steadytune_trainer.data.tokens import Tokens
from steadytune_trainer.model.build import ShardedModel
from steadytune_trainer.worker.group import Group

IGNORED = -100
# For a rank that has no example left but must take part in the others' collectives.
FILLER = Example([0, 0], [False, False])
PROBE_TOKENS = 8


def summed_loss(
    model: PreTrainedModel, examples: list[Example], rows: Rows, device: torch.device
) -> torch.Tensor:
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
    inputs = _inputs([example.tokens for example in examples], rows, device)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        # The head is the largest activation, so it sees only the positions that are scored.
        scored = (
            (labels != IGNORED).any(dim=0).nonzero()[:, 0] if any(examples[0].trained) else torch.tensor([0])
        )
        labels, inputs["logits_to_keep"] = labels[:, scored], scored.to(device)
    logits = model(**inputs).logits
    return cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten().to(device), ignore_index=IGNORED, reduction="sum"
    )


def _lay_out(sequences: list[list[int]], rows: Rows, padding: int) -> torch.Tensor:
    tensors = [torch.tensor(each) for each in sequences]
    return torch.cat(tensors)[None] if rows == "packed" else pad_sequence(tensors, True, padding)


def _inputs(sequences: list[list[int]], rows: Rows, device: torch.device) -> dict[str, Any]:
    inputs = {"input_ids": _lay_out(sequences, rows, 0)}
    if rows == "packed":
        # transformers keeps packed examples apart by their positions, but only with no mask and no cache.
        inputs["position_ids"] = _lay_out([list(range(len(each))) for each in sequences], rows, 0)
    else:
        inputs["attention_mask"] = _lay_out([[1] * len(each) for each in sequences], rows, 0)
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"use_cache": False}


@torch.no_grad()
def choose(model: ShardedModel, tokens: Tokens, group: Group) -> Rows:
    """Collective. Packs only if it sees that one example in a row cannot affect the next."""
    module = model.module
    if _depends_on_longest_row(module, int(tokens.lengths.max())):
        return "single"
    module.eval()
    vocabulary = module.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    one, other, probe = torch.randint(vocabulary, (3, PROBE_TOKENS), generator=generator).tolist()

    def logits(rows: Rows, *sequences: list[int]) -> torch.Tensor:
        result: torch.Tensor = module(**_inputs(list(sequences), rows, group.device)).logits
        return result[0, -PROBE_TOKENS:].float()

    alone, after_one = logits("padded", probe), logits("packed", one, probe)
    after_other = logits("packed", other, probe)
    model.reshard()
    scale = alone.abs().max()
    # Rows of one shape take the same kernels, so any leak shows. Another shape brings rounding of its own.
    leaks = (after_one - after_other).abs().max() > 1e-5 * scale
    misplaced = (after_one - alone).abs().max() > 0.1 * scale
    return "padded" if group.any(bool(leaks or misplaced)) else "packed"


def _depends_on_longest_row(model: PreTrainedModel, longest: int) -> bool:
    """LongRoPE switches its frequencies for a whole forward pass once any position passes a threshold."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0)
