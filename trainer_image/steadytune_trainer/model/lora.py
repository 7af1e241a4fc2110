"""Adds a LoRA adapter to a model that has no weights yet, and makes its first ones."""

import math
import warnings
from collections import defaultdict
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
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


@cache
def is_refused(model_type: str, name: str) -> bool:
    """Says whether PEFT refuses to adapt a linear layer of that name in a model of that type."""
    model: Any = nn.ModuleDict({name: nn.Linear(1, 1, device="meta")})
    model.config = SimpleNamespace(model_type=model_type)
    try:
        with torch.random.fork_rng(devices=[]):
            _Injector(model, LoraConfig(target_modules=[name]), "default", low_cpu_mem_usage=True)
    except ValueError:
        return True
    return False


def add_adapter(
    model: PreTrainedModel, lora: spec.Lora, extras: list[str], targets: dict[str, Any]
) -> LoraConfig:
    """Changes `model` in place, and freezes all but the adapter and the `extras`."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(alpha) if (alpha := lora.alpha_or_default).is_integer() else alpha,  # type: ignore[arg-type]
        # PEFT would refuse to load an adapter for experts that names a dropout.
        lora_dropout=0.0 if targets.get("target_parameters") else lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **targets,
    )
    keeps_names = all("." in name for name in targets["target_modules"])
    trained = [weight for name in extras for weight in model.get_submodule(name).parameters()]
    try:
        # The warnings are of ties and transposed layers, which we see to.
        with warnings.catch_warnings(action="ignore"):
            _Injector(model, config, "default", low_cpu_mem_usage=True)
    except ValueError as error:
        raise BadInput(
            f"spec.lora: PEFT cannot adapt this model: {shorten(' '.join(str(error).split()), 400)}"
        ) from None
    if keeps_names:  # PEFT has shortened them, with no regard to a tower that is not there.
        config.target_modules = targets["target_modules"]
    for layer in model.modules() if lora.dropout > config.lora_dropout else ():
        if isinstance(layer, LoraLayer):
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    for weight in trained:
        weight.requires_grad_()
    return config


def describe(model: nn.Module) -> str:
    """Says which layers have an adapter, by rank."""
    names = defaultdict(set)
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            *_, parent, last = f".{layers.plain_name(path)}".split(".")
            if isinstance(layer, ParamWrapper):
                name = f"{last}.{layer.parameter_name}"
            else:
                name = f"experts.*.{last}" if parent.isdecimal() and ".experts." in path else last
            names[layer.r["default"]].add(name)
    return "; ".join(
        f"rank {rank} on {', '.join(sorted(names[rank]))}" for rank in sorted(names, reverse=True)
    )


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
