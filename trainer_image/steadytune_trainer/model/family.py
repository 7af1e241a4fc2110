"""What differs between architectures. It is read from the built model, so a new one needs no code of ours."""

import dis
import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Self

from torch import nn
from transformers import PreTrainedModel

from steadytune_trainer.model import layers

_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")
_HARMLESS = ("device", "shape")


@dataclass(frozen=True)
class Experts:
    """One layer's."""

    path: str
    count: int
    stacks: list[str]
    """The names of its weights that have a matrix for each expert. Without any, each expert is a layer."""
    router: str | None
    scorer: str | None
    """The layer in the router, or the router itself, whose weight has a row for each expert."""


@dataclass(frozen=True)
class Family:
    """Layers by their names in the model without an adapter."""

    towers: list[str]
    """What a multimodal model has beside its language model: encoders, and their projectors."""
    experts: list[Experts]
    experts_per_token: int
    mixers: list[str]
    """State-space and linear-attention layers, which are known by their convolution."""
    uncalled: list[str]
    """Linear layers whose owner computes with their weight, and so would go past an adapter."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        towers = _towers(model)
        own = {name: each for name, each in model.named_modules() if not layers.inside(name, towers)}
        experts = list(filter(None, (_experts(own, name) for name in own if name.endswith(".experts"))))
        mixers = [
            name for name, each in own.items() if any(isinstance(c, nn.Conv1d) for c in each.children())
        ]
        uncalled = [
            f"{name}.{child}"
            for name, owner in own.items()
            for child, layer in owner.named_children()
            if name and isinstance(layer, layers.LINEAR) and child in _weights_read_by(type(owner))
        ]
        return cls(towers, experts, _experts_per_token(model) if experts else 1, mixers, uncalled)

    @property
    def routers(self) -> list[str]:
        return [each.router for each in self.experts if each.router]

    @property
    def stacks(self) -> list[str]:
        return [f"{each.path}.{name}" for each in self.experts for name in each.stacks]


def _towers(model: PreTrainedModel) -> list[str]:
    if model.config.get_text_config() is model.config:
        return []
    decoder, text = model.get_decoder(), {model.get_input_embeddings(), model.get_output_embeddings()}
    place = next(name for name, each in model.named_modules() if each is decoder).rpartition(".")[0]
    if decoder is model:
        return []
    return [
        f"{place}.{name}".lstrip(".")
        for name, child in model.get_submodule(place).named_children()
        if child is not decoder and text.isdisjoint(child.modules()) and list(child.parameters())
    ]


def _experts(modules: dict[str, nn.Module], path: str) -> Experts | None:
    module, parent = modules[path], path.rpartition(".")[0]
    stacks = {name: each for name, each in module.named_parameters(recurse=False) if each.ndim == 3}
    if not (stacks or isinstance(module, nn.ModuleList | nn.ModuleDict)):
        return None
    count = len(next(iter(stacks.values()))) if stacks else len(list(module.children()))
    for name, sibling in modules[parent].named_children():
        if re.fullmatch("gate|router", name):
            weights = sibling.named_parameters(prefix=f"{parent}.{name}")
            rows = (key for key, each in weights if key.endswith(".weight") and each.shape[:-1] == (count,))
            scorer = next(rows, "").removesuffix(".weight") or None
            return Experts(path, count, list(stacks), f"{parent}.{name}", scorer)
    return Experts(path, count, list(stacks), None, None)


def _experts_per_token(model: PreTrainedModel) -> int:
    values = (getattr(model.config.get_text_config(), name, None) for name in _PER_TOKEN)
    return next((each for each in values if isinstance(each, int) and each > 0), 1)


@cache
def _weights_read_by(owner: type) -> set[str]:
    """Returns each `name` for which one of its methods has `name.weight`.

    Running the model would not tell, as a fused kernel that reads the weight is used only on a GPU.
    """
    found = set()
    for name, method in vars(owner).items():
        if inspect.isfunction(method := inspect.unwrap(method)) and "init" not in name:
            loaded = [
                each.argval if each.opname == "LOAD_ATTR" else None for each in dis.get_instructions(method)
            ]
            triples = zip(loaded, loaded[1:], loaded[2:], strict=False)
            found |= {
                layer for layer, part, use in triples if layer and part == "weight" and use not in _HARMLESS
            }
    return found
