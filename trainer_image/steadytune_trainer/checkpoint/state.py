"""The tensors of a checkpoint: their names, and whether they fit a model."""

from collections.abc import Mapping

import torch

from steadytune.errors import BadInput
from steadytune.store.manifest import Manifest, TensorInfo

OPTIMIZER_PREFIX = "optimizer."
MOMENTS = ("exp_avg", "exp_avg_sq")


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
