"""The state that a checkpoint holds, and whether a stored one fits it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from steadytune.errors import BadInput
from steadytune.store.manifest import LogMark, LoopState, Manifest, TensorInfo

OPTIMIZER_PREFIX = "optimizer."
MOMENTS = ("exp_avg", "exp_avg_sq")


class StepLog(Protocol):
    """The lines that a loop logs for its steps. A snapshot carries those that are not yet durable."""

    def since(self, committed_step: int) -> str: ...
    def mark(self) -> LogMark | None: ...
    def sync(self) -> None: ...


@dataclass(frozen=True)
class State:
    """All that the checkpointer knows of what it saves."""

    tensors: Mapping[str, torch.Tensor]
    """Of any dtype. A DTensor is saved in slices."""
    saved_by: Callable[[int], set[str]]
    """Gives the tensors of which a rank saves its slice."""
    is_on_every_node: bool
    """Then a node takes its peers' replicas from its own copy, and nothing is sent."""
    fingerprint: str
    """A state is restored only into a run with the same."""
    document: Callable[[], LoopState]
    """Gives what there is besides the tensors, at the end of a step."""
    must_keep: Callable[[int], bool]
    """Says whether the run needs a checkpoint of that very step."""
    refresh: Callable[[], bool] = lambda: False
    """All ranks call it before each snapshot. It brings `tensors` up to date, and says whether any name,
    shape or owner has changed."""


def optimizer_key(weight: str, part: str) -> str:
    return f"{OPTIMIZER_PREFIX}{weight}.{part}"


def misfit(stored: Mapping[str, TensorInfo], wanted: Mapping[str, torch.Tensor]) -> str | None:
    """The first weight that differs."""
    has, needs = (
        {name: list(each.shape) for name, each in tensors.items() if not name.startswith(OPTIMIZER_PREFIX)}
        for tensors in (stored, wanted)
    )
    name = min((name for name in has.keys() | needs.keys() if has.get(name) != needs.get(name)), default=None)
    return name and f"{name} is {has.get(name, 'absent')} there and {needs.get(name, 'absent')} here"


def check_fit(manifest: Manifest, wanted: Mapping[str, torch.Tensor]) -> None:
    if difference := misfit(manifest.tensors, wanted):
        raise BadInput(
            f"The checkpoint at step {manifest.step} does not fit the model as it is built now: "
            f"{difference}. Use the transformers and PEFT versions that wrote it (spec.image)."
        )
