"""Which layers get an adapter, and with which rank."""

import math
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.store.record import Adaptation
from steadytune_trainer.model import layers
from steadytune_trainer.model.family import Family

ALWAYS_ALLOWED_RANK = 256
"""So that a job can be tried on a tiny model."""
IN_EXPERTS = r"experts\..+"
# The names of a dense MLP's layers reach the experts' stacks too.
_FUSED = ("gate_proj", "up_proj")
_FUSED_STACK = "gate_up_proj"

Targets = dict[str, Any]
"""Fields of PEFT's `LoraConfig`."""


def problems(model: PreTrainedModel, family: Family, lora: spec.Lora) -> list[str]:
    found = []
    width = next(model.get_input_embeddings().parameters()).shape[1]
    for field, rank in (("rank", lora.rank), ("expertRank", lora.expert_rank or 0)):
        if rank > max(width, ALWAYS_ALLOWED_RANK):
            found.append(
                f"spec.lora.{field}: {rank:,} is above the model's width of {width:,}, so the adapter would "
                "be larger than the model. Write one such as 16, or remove spec.lora to train all weights."
            )
    if lora.expert_rank and not family.experts:
        found.append("spec.lora.expertRank: this model has no experts. Remove the field.")
    if lora.targets != [spec.ALL_LINEAR]:
        names = _adaptable(model) + [name for each in family.stacks for name in _names_of_stack(each)]
        found += layers.complain(
            model, "spec.lora.targets", lora.targets, names, "a linear or embedding layer"
        )
    weighted = [name for name, each in model.named_modules() if name and any(True for _ in each.parameters())]
    return found + layers.complain(
        model, "spec.lora.extraModules", lora.extra_modules or [], weighted, "a layer with weights"
    )


def extra_modules(model: PreTrainedModel, endings: list[str]) -> list[str]:
    """Returns the outermost layers to train in full. To name one of two tied layers is to name both."""
    modules = dict(model.named_modules())
    named = layers.ending_in(modules, *endings)
    weights = {weight for name in named for weight in modules[name].parameters()}
    named += [
        name for name, module in modules.items() if not weights.isdisjoint(module.parameters(recurse=False))
    ]
    return sorted({name for name in named if not layers.inside(name.rpartition(".")[0], named)})


def choose(
    model: PreTrainedModel, family: Family, lora: spec.Lora, extras: list[str], adaptation: Adaptation | None
) -> Targets:
    is_default = lora.targets == [spec.ALL_LINEAR]
    if is_default:
        modules, stacks = _default(model, family, lora, extras, adaptation)
    else:
        modules, stacks = _named(model, family, lora, extras, adaptation)
    if adaptation is None or not (family.experts or family.towers or family.uncalled):
        return _in_pefts_words(model, family, lora, extras, modules)
    if len(stacks) == len(family.stacks):
        stacks = sorted({".".join(name.split(".")[-2:]) for name in stacks})
    # Whole names, as a short one would also match in a tower, and PEFT would read more into it on loading.
    targets: Targets = {"target_modules": modules, "target_parameters": stacks or None}
    if not family.experts:
        return targets
    if adaptation.modules is not None and is_default:
        targets["target_parameters"] = adaptation.parameters or None
    if adaptation.modules is not None and not lora.expert_rank:
        return targets | {"rank_pattern": adaptation.rank_pattern, "alpha_pattern": adaptation.alpha_pattern}
    rank = lora.expert_rank or adaptation.expert_rank or max(1, lora.rank // family.experts_per_token)
    has_experts = stacks or any(
        layers.inside(name, [each.path for each in family.experts]) for name in modules
    )
    if has_experts and rank != lora.rank:
        share = math.sqrt(rank / lora.rank) if lora.rslora else rank / lora.rank
        targets["rank_pattern"] = {IN_EXPERTS: rank}
        targets["alpha_pattern"] = {IN_EXPERTS: lora.alpha_or_default * share}
    return targets


def _default(
    model: PreTrainedModel, family: Family, lora: spec.Lora, extras: list[str], adaptation: Adaptation | None
) -> tuple[list[str], list[str]]:
    """Returns the layers and the stacks that `all-linear` stands for."""
    modules = [name for name in layers.linear_layers(model) if not layers.inside(name, extras)]
    if adaptation:
        left_out, given = family.towers + family.routers + family.uncalled, set(adaptation.modules or ())
        modules = [name for name in modules if name in given or not layers.inside(name, left_out)]
    if not modules:
        raise BadInput(
            "spec.lora.extraModules: it leaves no layer to adapt. Remove lora to train all weights."
        )
    return modules, [name for name in family.stacks if not (lora.dora or layers.inside(name, extras))]


def _named(
    model: PreTrainedModel, family: Family, lora: spec.Lora, extras: list[str], adaptation: Adaptation | None
) -> tuple[list[str], list[str]]:
    modules = layers.ending_in(_adaptable(model), *lora.targets)
    stacks = [name for name in family.stacks if layers.ending_in(_names_of_stack(name), *lora.targets)]
    if adaptation is None:
        return modules, stacks
    for name in modules + stacks:
        if layers.inside(name, extras):
            raise BadInput(
                f"spec.lora: {name} is among the targets, and extraModules also "
                "trains it, or a layer that is tied to it, in full. Remove it from one of the two."
            )
        if name in family.uncalled:
            raise BadInput(
                f"spec.lora.targets: the model computes with the weight of {name} directly, so an adapter "
                "there would have no effect. Remove it."
            )
    for name in stacks:
        whole, *halves = (bool(layers.ending_in([each], *lora.targets)) for each in _names_of_stack(name))
        if not (whole or all(halves)):
            raise BadInput(f"spec.lora.targets: the experts have {' and '.join(_FUSED)} as one. Name both.")
    if stacks and lora.dora:
        raise BadInput(
            f"spec.lora.dora: PEFT has no DoRA for stacked experts, such as {stacks[0]}. Remove it, or name "
            "only other layers in spec.lora.targets."
        )
    given = set(adaptation.modules or ())
    return [name for name in modules if name in given or not layers.inside(name, family.towers)], stacks


def _in_pefts_words(
    model: PreTrainedModel, family: Family, lora: spec.Lora, extras: list[str], modules: list[str]
) -> Targets:
    """For a plain model. In a run without an `Adaptation`, PEFT also reads experts and routers into these."""
    if lora.targets != [spec.ALL_LINEAR]:
        return {
            "target_modules": [each for each in lora.targets if layers.ending_in(modules, each)],
            "target_parameters": [each for each in lora.targets if layers.ending_in(family.stacks, each)]
            or None,
        }
    mixtures = [name.rpartition(".experts")[0] for name in family.stacks]
    is_in_full = any(layers.inside(name, mixtures) for name in extras) or any(
        layers.inside(name, extras) for name in family.stacks
    )
    spares_experts = family.stacks and (lora.dropout or lora.dora or is_in_full)
    return {
        "target_modules": modules if spares_experts else spec.ALL_LINEAR,
        "exclude_modules": sorted(set(layers.linear_layers(model)) - set(modules)) or None,
    }


def _adaptable(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_modules() if isinstance(each, (*layers.LINEAR, nn.Embedding))]


def _names_of_stack(name: str) -> list[str]:
    path, _, last = name.rpartition(".")
    return [name, *(f"{path}.{half}" for half in _FUSED if last == _FUSED_STACK)]
