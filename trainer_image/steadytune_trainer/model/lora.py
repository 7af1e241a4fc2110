"""Adds a LoRA adapter to a model that has no weights yet, and makes its first ones."""

import math
import warnings
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import Linear
from peft.tuners.lora.layer import dispatch_default
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.records import digest
from steadytune.text import shorten
from steadytune_trainer.model import layers

PEFT_PREFIX = "base_model.model."
ALWAYS_ALLOWED_RANK = 256
"""So that a job can be tried on a tiny model."""


def peft_name(name: str) -> str:
    """What PEFT's files call a weight of a checkpoint."""
    return PEFT_PREFIX + name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


class _Injector(LoraModel):
    """PEFT's own also looks for other libraries' quantized layers, which are never there. For that it would
    import bitsandbytes, which takes seconds of every restart.
    """

    @staticmethod
    def _create_new_module(
        lora_config: LoraConfig, adapter_name: str, target: nn.Module, **options: Any
    ) -> Any:
        if (layer := dispatch_default(target, adapter_name, config=lora_config, **options)) is None:
            raise ValueError(f"it has no adapter for a {type(target).__name__} layer.")
        return layer


def experts(model: nn.Module) -> list[str]:
    """A mixture of experts keeps them stacked in one weight, with no layer for each."""
    return [
        name
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and "expert" in name and not name.endswith(".weight")
    ]


def problems(model: PreTrainedModel, lora: spec.Lora) -> list[str]:
    found = []
    width = next(model.get_input_embeddings().parameters()).shape[1]
    if lora.rank > max(width, ALWAYS_ALLOWED_RANK):
        found.append(
            f"spec.lora.rank: {lora.rank:,} is above the model's width of {width:,}, so the adapter would be "
            "larger than the model. Write one such as 16, or remove spec.lora to train all weights."
        )
    if lora.targets != [spec.ALL_LINEAR]:
        kind = "a linear or embedding layer"
        found += layers.complain(
            model, "spec.lora.targets", lora.targets, _adaptable(model) + experts(model), kind
        )
    weighted = [name for name, each in model.named_modules() if name and any(True for _ in each.parameters())]
    return found + layers.complain(
        model, "spec.lora.extraModules", lora.extra_modules or [], weighted, "a layer with weights"
    )


def _adaptable(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_modules() if isinstance(each, (*layers.LINEAR, nn.Embedding))]


def extra_modules(model: PreTrainedModel, endings: list[str]) -> list[str]:
    """The outermost layers to train in full. To name one of two tied layers is to name both."""
    modules = dict(model.named_modules())
    named = layers.ending_in(modules, *endings)
    weights = {weight for name in named for weight in modules[name].parameters()}
    named += [
        name for name, module in modules.items() if not weights.isdisjoint(module.parameters(recurse=False))
    ]
    return sorted({name for name in named if not layers.inside(name.rpartition(".")[0], named)})


def add_adapter(model: PreTrainedModel, lora: spec.Lora, extras: list[str]) -> LoraConfig:
    """Changes `model` in place, and freezes all but the adapter and the `extras`."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(alpha) if (alpha := lora.alpha_or_default).is_integer() else alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **_targets(model, lora, extras),
    )
    trained = [weight for name in extras for weight in model.get_submodule(name).parameters()]
    try:
        # The warnings are of ties and transposed layers, which we see to.
        with warnings.catch_warnings(action="ignore"):
            _Injector(model, config, "default", low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(
            f"spec.lora: PEFT cannot adapt this model: {shorten(' '.join(str(error).split()), 400)}"
        ) from None
    for weight in trained:
        weight.requires_grad_()
    return config


def _targets(model: PreTrainedModel, lora: spec.Lora, extras: list[str]) -> dict[str, Any]:
    if lora.targets == [spec.ALL_LINEAR]:
        linear = [name for name in layers.linear_layers(model) if not layers.inside(name, extras)]
        if not linear:
            raise BadInput(
                "spec.lora.extraModules: it leaves no layer to adapt. Remove lora to train all weights."
            )
        return {
            "target_modules": linear if spares_experts(model, lora, extras) else spec.ALL_LINEAR,
            "exclude_modules": sorted(set(layers.linear_layers(model)) - set(linear)) or None,
        }
    adaptable, stacked = _adaptable(model), experts(model)
    for name in layers.ending_in(adaptable + stacked, *lora.targets):
        if layers.inside(name, extras):
            raise BadInput(
                f"spec.lora: {name} is among the targets, and extraModules also "
                "trains it, or a layer that is tied to it, in full. Remove it from one of the two."
            )
    of_experts = [each for each in lora.targets if layers.ending_in(stacked, each)]
    if of_experts and lora.dropout:
        raise BadInput(
            f"spec.lora.dropout: PEFT has no dropout for stacked experts ({', '.join(of_experts)}). "
            "Remove the dropout, or those targets."
        )
    return {
        "target_modules": [each for each in lora.targets if layers.ending_in(adaptable, each)],
        "target_parameters": of_experts or None,
    }


def spares_experts(model: PreTrainedModel, lora: spec.Lora, extras: list[str]) -> bool:
    """PEFT's `all-linear` takes in stacked experts and their router, but has no dropout or DoRA there."""
    stacked = experts(model)
    routers = {name.rpartition(".experts")[0] for name in stacked}
    clash = any(layers.inside(name, routers) for name in extras) or any(
        layers.inside(n, extras) for n in stacked
    )
    return lora.targets == [spec.ALL_LINEAR] and bool(stacked) and (lora.dropout > 0 or lora.dora or clash)


class _FusedLinear(Linear):
    """PEFT's layer, but the second product adds into the base layer's output and the scale goes on the
    narrow side. That spares four passes over the widest activations.
    """

    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        inputs = x.reshape(-1, x.shape[-1])
        narrow = self.lora_A["default"](self.lora_dropout["default"](inputs)) * self.scaling["default"]
        outputs: torch.Tensor = self.base_layer(inputs).addmm_(narrow, self.lora_B["default"].weight.T)
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


def fuse(model: nn.Module) -> None:
    """Leaves alone a layer that tensor-parallel ranks share, whose halves have collectives between them."""
    for layer in model.modules():
        if type(layer) is Linear and all(
            type(half["default"]) is nn.Linear for half in (layer.lora_A, layer.lora_B)
        ):
            layer.__class__ = _FusedLinear


def first_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """PEFT's distributions, drawn from the weight's name so that every layout starts alike."""
    generator = torch.Generator().manual_seed(int(digest([seed, name]), 16))
    if ".lora_A" in name:
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
    return torch.randn(shape, generator=generator) if ".lora_embedding_B" in name else torch.zeros(shape)
