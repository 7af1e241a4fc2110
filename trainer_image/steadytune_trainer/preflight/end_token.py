"""Finds an end-of-turn token that the base model has never seen, and that an adapter cannot teach it.

Base models reserve such tokens with output rows that are all alike. While the head is frozen, no hidden
state can make one of them more likely than the others, so the model never learns to stop.
"""

from collections import Counter

import torch

from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.model import layers
from steadytune_trainer.model.kernels import token_rows
from steadytune_trainer.model.skeleton import Skeleton

NEAR = 0.05
"""Rows this close, as a share of a typical row's length, are alike."""
SAMPLED_EXAMPLES = 200
LEAST_SHARE = 0.1
"""Of the examples. One that is cut may end with any token."""
_ROWS_AT_ONCE = 4096


def unlearnt_tokens(skeleton: Skeleton, data: Tokens) -> set[int]:
    """Such end tokens, and the other tokens like them that the responses have, such as a tool call's tags."""
    head = layers.head(skeleton.module)
    trained = (name for name, each in head.named_parameters() if each.requires_grad)
    if any(not name.startswith(token_rows.MODULE) for name in trained):
        return set()
    ends, written = Counter[int](), set[int]()
    for index in range(0, len(data), -(-len(data) // SAMPLED_EXAMPLES)):
        example = data[index]
        own = [token for token, is_trained in zip(example.tokens, example.trained, strict=True) if is_trained]
        ends[own[-1]] += 1
        written.update(own)
    name = next(name for name, module in skeleton.module.named_modules() if module is head)
    rows, found = skeleton.files.read(f"{name}.weight"), set[int]()
    for token, count in ends.items():
        if (
            count >= LEAST_SHARE * ends.total()
            and token < len(rows)
            and len(alike := _alike(rows, token)) > 1
        ):
            found |= alike & written
    return found


def _alike(rows: torch.Tensor, token: int) -> set[int]:
    limit = NEAR * rows[:_ROWS_AT_ONCE].float().norm(dim=1).median()
    distances = torch.cat(
        [(part.float() - rows[token].float()).norm(dim=1) for part in rows.split(_ROWS_AT_ONCE)]
    )
    return set((distances <= limit).nonzero()[:, 0].tolist())
