"""Keeps the examples of a packed row apart in a hybrid's state-space and linear-attention layers.

Fast kernels take the examples' boundaries. Any other mixer is called once for each example. That happens
inside the block, where FSDP has no collectives, and tensor-parallel ranks have the same examples.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel

from steadytune.store.record import Mixing
from steadytune_trainer.model.kernels.attention import Spans

_ATTRIBUTE = "example_mixers"
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Mixers:
    """Stands in for the forward pass of each of a model's mixers."""

    def __init__(self, model: PreTrainedModel, names: list[str]) -> None:
        self._layers = [model.get_submodule(name) for name in names]
        self.mixing: Mixing | None = None
        self._outcomes: set[bool] | None = None
        self._lengths: list[int] = []
        """Of the last row, as not every block hands its arguments on. Recomputation finds them here too, so
        a row's backward pass must come before the next row."""
        model.register_forward_pre_hook(self._begin_row, with_kwargs=True)

    def begin_trial(self, outcomes: set[bool]) -> None:
        """From now on, notes there whether a call worked, and raises nothing if it did not."""
        self._outcomes = outcomes
        for layer in self._layers:
            layer.training = True  # Training may take other kernels. The layers inside get no dropout.

    def end_trial(self) -> None:
        self._outcomes = None
        for layer in self._layers:
            layer.training = False

    def _begin_row(self, _: nn.Module, __: object, inputs: dict[str, Any]) -> None:
        self._lengths = inputs["spans"].lengths if self.mixing and "spans" in inputs else []
        # Where transformers chooses kernels, it resets these at each change between training and evaluation.
        for layer in self._layers:
            if getattr(layer.forward, "func", None) != self._forward:
                layer.forward = partial(self._forward, layer.forward)

    def _forward(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        options.pop("spans", None)
        bare = {name: each for name, each in options.items() if name not in _BOUNDARIES}
        if len(self._lengths) < 2:
            return stock(*arguments, **bare)
        try:
            if self.mixing == "boundaries":
                output = stock(*arguments, **options)
            else:
                output = _for_each_example(stock, self._lengths, arguments, bare)
        except (ValueError, RuntimeError, TypeError, AssertionError):
            if self._outcomes is None:
                raise
            # The pass must reach its end, or FSDP would be left in the middle of it.
            self._outcomes.add(False)
            return stock(*arguments, **bare)
        if self._outcomes is not None:
            self._outcomes.add(True)
        return output


def of(model: PreTrainedModel) -> Mixers | None:
    """Returns the model's mixers, if they are keeping examples apart."""
    mixers: Mixers | None = getattr(model, _ATTRIBUTE, None)
    return mixers if mixers and mixers.mixing else None


def is_supported(model: PreTrainedModel, names: list[str]) -> bool:
    """Says whether the model has mixers, and takes arguments that it does not know."""
    kinds = {each.kind for each in inspect.signature(model.forward).parameters.values()}
    return inspect.Parameter.VAR_KEYWORD in kinds and bool(names)


def switch(model: PreTrainedModel, names: list[str], mixing: Mixing | None) -> None:
    """Sets how the mixers of these names keep examples apart."""
    if mixing and not hasattr(model, _ATTRIBUTE):
        setattr(model, _ATTRIBUTE, Mixers(model, names))
    if mixers := getattr(model, _ATTRIBUTE, None):
        mixers.mixing = mixing


def boundaries(spans: Spans) -> dict[str, Any]:
    """Returns transformers' arguments for a packed row. Some attention layers of hybrids read them too."""
    numbers = torch.arange(len(spans.lengths), dtype=torch.int32)
    owners = numbers.repeat_interleave(spans.host_edges.diff())[None]
    edges, longest = spans.edges, max(spans.lengths)
    values = edges, edges, longest, longest, owners.to(edges.device, non_blocking=True)
    return dict(zip(_BOUNDARIES, values, strict=True))


def _for_each_example(
    stock: Callable[..., Any], lengths: list[int], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Cuts every argument that has a value for each token, and joins the results."""
    whole, row = (arguments, options), (1, sum(lengths))
    per_token = (each for each in tree_leaves(whole) if torch.is_tensor(each) and each.shape[:2] == row)
    parts = {id(each): each.split(lengths, dim=1) for each in per_token}
    if not parts:
        raise ValueError("no argument of this mixer has a value for each token")

    def call(number: int) -> Any:
        own, named = tree_map(lambda each: parts[id(each)][number] if id(each) in parts else each, whole)
        return stock(*own, **named)

    def join(*results: Tensor | None) -> Tensor | None:
        tensors = [each for each in results if each is not None]
        return torch.cat(tensors, dim=1) if tensors else None

    return tree_map(join, *map(call, range(len(lengths))))
