"""The model with its adapter and no weights. Every check of a spec against its model happens here."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from peft import LoraConfig
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedModel

from steadytune.errors import BadInput
from steadytune.spec import ALL_LINEAR, JobSpec, Quantization
from steadytune_trainer.model import dora, layers, lora
from steadytune_trainer.model.base import new_tokens, release_format
from steadytune_trainer.model.base.new_tokens import Vocabulary
from steadytune_trainer.model.base.tokenizer import JobTokenizer, load_config, unusable
from steadytune_trainer.model.base.weights import BaseWeights, untie
from steadytune_trainer.model.kernels import token_rows
from steadytune_trainer.model.parallel.tensor_plan import Splits, choose_splits
from steadytune_trainer.runtime.grid import Grid


@dataclass(frozen=True)
class Skeleton:
    module: PreTrainedModel
    weights: BaseWeights | None
    adapter: LoraConfig | None
    extras: list[str]
    """The layers that are trained in full beside the adapter."""
    quantized: list[str]
    splits: Splits
    folder: Path
    trust_code: bool
    vocabulary: Vocabulary
    with_token_rows: list[str]
    """The layers of which the rows in `vocabulary` are trained."""

    @classmethod
    def build(
        cls,
        folder: Path,
        spec: JobSpec,
        with_weights: bool,
        untied: bool = False,
        vocabulary: Vocabulary | None = None,
    ) -> Self:
        """`with_weights` also holds the model against its files. Else `untied` tells what they say.

        Without `vocabulary`, a job that adds tokens loads its tokenizer to find them.
        """
        Grid.of(spec)
        model, quantization = bare_model(folder, spec.model.trust_remote_code), spec.model.quantization
        pieces, rows = vocabulary = vocabulary or JobTokenizer(folder, spec.model).vocabulary
        weights = BaseWeights(folder, model, pieces) if with_weights else None
        new_tokens.grow(model, pieces)
        if untied:
            untie(model)
        if weights and spec.lora:
            model = deepcopy(model)
        problems = lora.problems(model, spec.lora) if spec.lora else []
        if quantization and quantization.targets != [ALL_LINEAR]:
            linear = [name for name, each in model.named_modules() if isinstance(each, layers.LINEAR)]
            field = "spec.model.quantization.targets"
            problems += layers.complain(model, field, quantization.targets, linear, "a linear layer")
        if spec.training.recomputed(1) and not model.supports_gradient_checkpointing:
            problems.append(
                "spec.training.activationCheckpointing: this model does not support it. Remove it."
            )
        if problems:
            raise BadInput(*problems)

        per_token = new_tokens.layers_of(model)
        in_full = per_token if rows is None and (pieces or spec.model.add_tokens) else []
        extras = lora.extra_modules(model, (spec.lora.extra_modules or []) + in_full) if spec.lora else []
        with_rows = [name for name in per_token if spec.lora and rows and not layers.inside(name, extras)]
        quantized = _quantized(model, quantization, extras) if quantization else []
        splits = choose_splits(model, spec.training.tensor_parallel)
        adapter = lora.add_adapter(model, spec.lora, extras) if spec.lora else None
        if spec.lora and spec.lora.dora and (problem := dora.problem(model)):
            raise BadInput(problem)
        _check_token_rows(model, with_rows, quantized)
        token_rows.install(model, with_rows, rows or [])
        trust_code = spec.model.trust_remote_code
        return cls(
            model, weights, adapter, extras, quantized, splits, folder, trust_code, vocabulary, with_rows
        )

    @cached_property
    def files(self) -> BaseWeights:
        """Opened at the first use, as a restart from memory needs none of them."""
        if self.weights:
            return self.weights
        return BaseWeights(self.folder, bare_model(self.folder, self.trust_code), self.vocabulary.pieces)

    def first_token_rows(self, name: str) -> torch.Tensor:
        """The base model's values for that trained weight."""
        return self.files.read(f"{name.removesuffix(token_rows.SUFFIX)}.weight")[self.vocabulary.token_rows]

    @property
    def trains_only_adapter(self) -> bool:
        return self.adapter is not None and not self.extras

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return layers.trainable_weights(self.module)


def bare_model(folder: Path, trust_code: bool) -> PreTrainedModel:
    """Its weights are on the meta device. Buffers, such as rotary frequencies, are real and exact."""
    config = load_config(folder, trust_code)
    if release_format.read(folder):
        release_format.remove_from_loaded(config)
    # The default kernel cannot cap attention logits, and would train another model than the one described.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if capped else {}
    try:
        with register_module_parameter_registration_hook(_without_values):  # type: ignore[arg-type]
            model: PreTrainedModel = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=trust_code, **options
            )
    except (ValueError, ImportError, OSError) as error:
        raise unusable("architecture as a causal language model", error) from None
    model.tie_weights()
    return model


def _without_values(_: nn.Module, __: str, weight: nn.Parameter) -> nn.Parameter:
    if not weight.is_meta:
        weight = nn.Parameter(weight.to("meta"), weight.requires_grad)
    # Or transformers would go through the motions of drawing it, for a good part of each restart.
    weight._is_hf_initialized = True  # type: ignore[attr-defined]
    return weight


def _check_token_rows(model: PreTrainedModel, names: list[str], quantized: list[str]) -> None:
    for name in names:
        if name in quantized or not isinstance(model.get_submodule(name), nn.Embedding | nn.Linear):
            field = "spec.model.quantization.targets" if name in quantized else "spec.lora.targets"
            raise BadInput(
                f"{field}: the job trains the rows that {name} has for tokens that are new to the model, so "
                "that layer cannot be a target too. Remove it there."
            )


def _quantized(model: PreTrainedModel, quantization: Quantization, extras: list[str]) -> list[str]:
    linear = layers.linear_layers(model)
    if quantization.targets == [ALL_LINEAR]:
        return [name for name in linear if not layers.inside(name, extras)]
    every = [name for name, each in model.named_modules() if isinstance(each, layers.LINEAR)]
    names = layers.ending_in(every, *quantization.targets)
    embedding = model.get_input_embeddings().weight
    for name in names:
        if layers.inside(name, extras) or model.get_submodule(name).weight is embedding:
            why = (
                "is trained in full"
                if layers.inside(name, extras)
                else "shares its weight with the embeddings"
            )
            raise BadInput(
                f"spec.model.quantization.targets: {name} {why}, so it cannot be quantized. Remove it."
            )
    return names
