"""Finds an end-of-turn token that the base model has never seen, and that an adapter cannot teach it.

Base models reserve such tokens with output rows that are all alike. While the head is frozen, no hidden
state can make one of them more likely than the others, so the model never learns to stop.
"""

from collections import Counter
from collections.abc import Iterable

from steadytune_trainer.data.tokens.examples import Example
from steadytune_trainer.model import layers
from steadytune_trainer.model.skeleton import Skeleton

NEAR = 0.05
"""Rows this close, as a share of a typical row's length, are alike."""
_ROWS_AT_ONCE = 4096


def warning(skeleton: Skeleton, examples: Iterable[Example]) -> str | None:
    head = skeleton.module.get_output_embeddings()
    if head is None or any(each.requires_grad for each in head.parameters()):
        return None
    ends = Counter(
        [token for token, trained in zip(each.tokens, each.trained, strict=True) if trained][-1]
        for each in examples
    )
    ((token, count),) = ends.most_common(1)
    if count <= ends.total() / 2:
        return None
    name = next(name for name, module in skeleton.module.named_modules() if module is head)
    rows = skeleton.files.read(layers.plain_name(f"{name}.weight"))
    limit = NEAR * rows[:_ROWS_AT_ONCE].float().norm(dim=1).median()
    alike = sum(
        int(((part.float() - rows[token].float()).norm(dim=1) <= limit).sum())
        for part in rows.split(_ROWS_AT_ONCE)
    )
    if alike < 2:
        return None
    return (
        f"Responses end with token {token}, which the base model was never trained on: {name} cannot tell it "
        f"from {alike - 1} other{'s' * (alike > 2)}. An adapter alone will not learn to stop. Add {name} to "
        "spec.lora.extraModules, or start from an instruction-tuned model."
    )
