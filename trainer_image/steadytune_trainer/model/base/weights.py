"""Reads the base model's weights one at a time, named and shaped as the model has them in memory.

A tensor is only mapped from its file, so a rank that takes a slice reads no more than that. Those that
transformers converts on loading, such as a layer's experts, go through its converters one by one.
A quantized tensor is dequantized whole, before any converter.
"""

from collections import defaultdict
from copy import deepcopy
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from steadytune_trainer.hub.errors import BadModel
from steadytune_trainer.model.base import new_tokens, release_format
from steadytune_trainer.model.base.stored import Stored, check_plain, list_tensors, serves_quantized_kernels
from steadytune_trainer.model.base.tokenizer import unusable

Tensors = dict[str, torch.Tensor]


class BaseWeights:
    def __init__(self, folder: Path, model: PreTrainedModel, pieces: new_tokens.Pieces | None = None) -> None:
        """Checks that the files hold all of `model`, which must never get an adapter. Then it grows."""
        self.model, wanted = model, model.state_dict()
        self.untied = False
        self.unused: dict[str, Stored] = {}
        """What the files hold beside this model's weights, such as a vision tower's."""
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        self._sources: dict[str, list[tuple[Stored, str | None]]] = defaultdict(list)
        self._prefix = ""
        """What the files' names begin with, if they are those of a multimodal model around this one."""
        form = release_format.read(folder)
        for stored in sorted(list_tensors(folder, form), key=lambda each: dot_natural_key(each.key)):
            name, pattern = rename_source_key(
                stored.key, renamings, converters, model.base_model_prefix, wanted
            )
            if name not in wanted and stored.key in wanted:
                name, pattern = stored.key, None
            if name in wanted:
                if form:
                    check_plain(stored, wanted[name])
                self._sources[name].append((stored, pattern))
                if stored.key == f"{model.base_model_prefix}.{name}":
                    self._prefix = f"{model.base_model_prefix}."
            elif not (form and serves_quantized_kernels(stored.key)):
                self.unused[stored.key] = stored
        model._weight_conversions = [each for each in transforms if each.was_used()]  # type: ignore[assignment]

        self._first: dict[str, str] = {}
        """For each weight, the one under which its sources are listed."""
        for first in self._sources:
            for name, outline in self._convert(first, outline=True).items():
                self._first[name] = first
                if outline.shape != wanted[name].shape:
                    raise BadModel(
                        f"{name} is {list(outline.shape)} in its files, but config.json makes it "
                        f"{list(wanted[name].shape)}. Use the configuration that belongs to these weights."
                    )
        self._aliases = self._follow_ties()
        if missing := sorted(wanted.keys() - self._first.keys() - self._aliases.keys()):
            raise BadModel(
                f"its files lack {len(missing)} of the model's weights, such as {missing[0]}. "
                "Name a whole causal language model."
            )
        self._pieces, self._per_token = pieces, new_tokens.layers_of(model) if pieces else []
        new_tokens.grow(model, pieces or {})

    def read(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the weight's exact values, in any type. They must not be written to.

        A caller that will round them to `dtype` can say so, which halves the memory for an FP8 weight.
        """
        name = self._aliases.get(name, name)
        stored = self._convert(self._first[name], dtype=dtype)[name]
        if self._pieces and name.rpartition(".")[0] in self._per_token:
            return new_tokens.grown(stored, self._pieces)
        return stored

    def groups(self, names: list[str]) -> list[list[str]]:
        """The weights, with those together that are one tensor in the files."""
        grouped = defaultdict(list)
        for name in names:
            grouped[self._first.get(name, name)].append(name)
        return list(grouped.values())

    def as_stored(self, group: Tensors) -> Tensors:
        """One of `groups` as `save_pretrained` would write it, which is what other programs can read."""
        named = {self._prefix + name: each for name, each in group.items()}
        reverted: Tensors = revert_weight_conversion(self.model, named)
        return reverted

    def _convert(self, first: str, outline: bool = False, dtype: torch.dtype | None = None) -> Tensors:
        converter = None
        for stored, pattern in self._sources[first]:
            tensor = torch.empty(stored.shape, device="meta") if outline else stored.read(dtype)
            if pattern is None:
                return {first: tensor}
            converter = converter or deepcopy(self._converters[pattern])
            converter.add_tensor(first, stored.key, pattern, tensor)  # type: ignore[arg-type]
        assert converter
        try:
            converted = converter.convert(first, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            if outline:
                raise unusable(f"weight {first}", error) from None
            raise
        return {name: each[0] if isinstance(each, list) else each for name, each in converted.items()}

    def _follow_ties(self) -> dict[str, str]:
        """Files hold a tied weight under either name. Two that differ are no tie, despite config.json."""
        aliases: dict[str, str] = {}
        for names in tied_names(self.model):
            if not (stored := [name for name in names if name in self._first]):
                continue
            aliases |= {name: stored[0] for name in names if name not in stored}
            one, *others = (self._convert(self._first[name])[name] for name in stored)
            if not all(one.dtype == other.dtype and torch.equal(one, other) for other in others):
                untie(self.model)
                self.untied = True
        return aliases


def stores_experts_apart(model: PreTrainedModel) -> bool:
    """Says whether such a model is published with a tensor for each expert, which the loading stacks."""
    converters = (each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter))
    return any(isinstance(step, MergeModulelist) for each in converters for step in each.operations)


def tied_names(model: torch.nn.Module) -> list[list[str]]:
    """The names of each weight that has several."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    return [each for each in names.values() if len(each) > 1]


def untie(model: PreTrainedModel) -> None:
    """For a model that has no weights yet."""
    for _, *others in tied_names(model):
        for name in others:
            layer, _, attribute = name.rpartition(".")
            weight = model.get_parameter(name)
            own = torch.nn.Parameter(weight.data, weight.requires_grad)
            setattr(model.get_submodule(layer), attribute, own)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
