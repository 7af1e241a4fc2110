"""What differs between architectures. It is read from the built model, so a new one needs no code of ours."""

import dis
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steadytune_trainer.model import layers, lora

_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


@dataclass(frozen=True)
class Experts:
    """One layer's."""

    path: str
    count: int
    stacks: list[str]
    """The names of its weights that have a matrix for each expert. Without any, each expert is a layer."""
    router: str | None
    is_groupable: bool
    """Whether transformers' interface for experts describes all that it computes."""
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
    """Linear layers whose weight is used in another way than by one product, which an adapter would miss."""
    inspected: list[str]
    """Those, and the ones whose owner asks for their weight's type. They cannot be quantized."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        towers = _towers(model)
        own = {name: each for name, each in model.named_modules() if not layers.inside(name, towers)}
        experts = list(filter(None, (_experts(own, name) for name in own if name.endswith(".experts"))))
        mixers = [
            name for name, each in own.items() if any(isinstance(c, nn.Conv1d) for c in each.children())
        ]
        uses = {name: _uses(own, name) for name, each in own.items() if isinstance(each, layers.LINEAR)}
        return cls(
            towers=towers,
            experts=experts,
            experts_per_token=_experts_per_token(model) if experts else 1,
            mixers=mixers,
            uncalled=[
                name
                for name, found in uses.items()
                if found - {"dtype"} or _peft_refuses(model, name, mixers)
            ],
            inspected=[name for name, found in uses.items() if found],
        )

    @property
    def routers(self) -> list[str]:
        return [each.router for each in self.experts if each.router]

    @property
    def stacks(self) -> list[str]:
        return [f"{each.path}.{name}" for each in self.experts for name in each.stacks]


def _towers(model: PreTrainedModel) -> list[str]:
    if model.config.get_text_config() is model.config:
        return []
    decoder, text = model.get_decoder(), {model.get_input_embeddings(), layers.head(model)}
    if decoder is model:
        return []
    place = next(name for name, each in model.named_modules() if each is decoder).rpartition(".")[0]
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
    is_groupable = hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)
    router = next((f"{parent}.{name}" for name in ("gate", "router") if f"{parent}.{name}" in modules), None)
    weights = modules[router].named_parameters(prefix=router) if router else ()
    scorers = (name for name, each in weights if name.endswith(".weight") and each.shape[:-1] == (count,))
    scorer = next(scorers, "").removesuffix(".weight") or None
    return Experts(path, count, list(stacks), router, is_groupable, scorer)


def _experts_per_token(model: PreTrainedModel) -> int:
    values = (getattr(model.config.get_text_config(), name, None) for name in _PER_TOKEN)
    return next((each for each in values if isinstance(each, int) and each > 0), 1)


def _peft_refuses(model: PreTrainedModel, path: str, mixers: list[str]) -> bool:
    """It knows of fused kernels that are not installed here, and would not load such an adapter."""
    return layers.inside(path, mixers) and lora.is_refused(model.config.model_type, path.rpartition(".")[2])


def _uses(modules: dict[str, nn.Module], path: str) -> set[str | None]:
    """Returns what is asked of a linear layer's weight, besides the plain product. None is all of it."""
    layer, (*parents, name) = modules[path], path.split(".")
    if type(layer).forward not in (nn.Linear.forward, Conv1D.forward):
        inputs, outputs = layers.features(layer)
        try:
            if layer(torch.empty(1, 3, inputs, device="meta")).shape != (1, 3, outputs):
                return {None}
        except (AttributeError, RuntimeError, TypeError):
            return {None}
    owners: list[type] = [type(modules[".".join(parents[:end])]) for end in range(1, len(parents) + 1)]
    return {use for each in owners for use in _uses_of_weights(each).get(name, ())} - {"device", "shape"}


@cache
def _uses_of_weights(owner: type) -> dict[str, set[str | None]]:
    """Returns, for each `name.weight` in the class's methods, the attribute that is asked of it, or None.

    Running the model would not tell, as a fused kernel that reads the weight is used only on a GPU.
    """
    uses = defaultdict(set)
    for name, method in vars(owner).items():
        if inspect.isfunction(method) and "init" not in name:
            steps = dis.get_instructions(inspect.unwrap(method))
            loaded = [each.argval if each.opname == "LOAD_ATTR" else None for each in steps]
            for layer, part, use in zip(loaded, loaded[1:], loaded[2:], strict=False):
                if layer and part == "weight":
                    uses[layer].add(use)
    return uses
