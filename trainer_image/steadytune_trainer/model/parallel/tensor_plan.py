"""Tensor parallelism: which layers to split, and how.

The plan is the one that transformers has for the architecture. Where it has none, or one that does not fit,
each linear layer is split on its own and its output gathered. That costs more traffic.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from steadytune.errors import BadInput
from steadytune_trainer.model import layers
from steadytune_trainer.model.parallel.tensor_linear import Split

_ALONE = Split(by_output=True, paired=False)
_STYLES = {
    "colwise": Split(by_output=True, paired=True),
    "rowwise": Split(by_output=False, paired=True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _ALONE),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Split(by_output=False, paired=False)),
}
_SEES_PART = "replicated_with_grad_allreduce"


@dataclass
class Splits:
    layers: dict[str, Split] = field(default_factory=dict)
    partial: list[str] = field(default_factory=list)
    """Layers, such as a norm for each head, that are whole on every rank but see only its heads."""
    unplanned: list[str] = field(default_factory=list)
    """The linear layers that the architecture's plan did not serve."""


def choose_splits(model: PreTrainedModel, size: int) -> Splits:
    splits = Splits()
    if size == 1:
        return splits
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    if isinstance(heads, int) and heads % size:
        raise BadInput(
            f"spec.training.tensorParallel: the model has {heads} attention heads, which {size} does not "
            f"divide. Choose from: {', '.join(str(n) for n in range(1, heads + 1) if heads % n == 0)}."
        )
    blocks = layers.blocks(model)
    for parent, styles in _planned(model, list(blocks)).items():
        if all(_fits(model, parent, name, style, size) for name, style in styles.items()):
            splits.layers |= {name: _STYLES[style] for name, style in styles.items() if style in _STYLES}
            splits.partial += [name for name, style in styles.items() if style == _SEES_PART]
    served = {name.rpartition(".")[0] for name in splits.layers}
    # A state-space mixer, known by its convolution, reads its layers' weights and does not call them.
    served |= {name.rpartition(".")[0] for name, each in model.named_modules() if isinstance(each, nn.Conv1d)}
    for name in layers.linear_layers(model):
        if name.rpartition(".")[0] not in served and layers.inside(name, blocks):
            splits.unplanned.append(name)
            if layers.features(model.get_submodule(name))[1] % size == 0:
                splits.layers[name] = _ALONE
    if not splits.layers:
        raise BadInput(
            f"spec.training.tensorParallel: this model has no layer to split by {size}. Remove the field."
        )
    return splits


def _planned(model: PreTrainedModel, blocks: list[str]) -> dict[str, dict[str, str]]:
    """Styles by layer, grouped by their attention or MLP. A group stands or falls as one."""
    plan, groups = model.tp_plan or {}, defaultdict[str, dict[str, str]](dict)
    for name, _ in [*model.named_modules(), *model.named_parameters()]:
        if (style := plan.get(re.sub(r"\.\d+\.", ".*.", name))) and layers.inside(name, blocks):
            groups[name.rpartition(".")[0]][name] = style
    return groups


def _fits(model: nn.Module, parent: str, name: str, style: str, size: int) -> bool:
    if style == _SEES_PART:
        return True
    owner = model.get_submodule(parent)
    layer, split = getattr(owner, name.rpartition(".")[2]), _STYLES.get(style)
    if split is None or not isinstance(layer, layers.LINEAR):
        return False
    head = getattr(owner, "head_dim", None) or getattr(owner, "head_size", 1)
    return layers.features(layer)[split.by_output] % (size * (head if split.paired else 1)) == 0
