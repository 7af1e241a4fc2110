"""Whether a job is compiled, and whether this machine has what that needs."""

import importlib.util
import os
import shutil

import torch

from steadytune.errors import BadInput
from steadytune.spec import JobSpec
from steadytune_trainer.data.batches import Indices
from steadytune_trainer.preflight.estimate import Estimate

WORTHWHILE = 1e16
"""Parameters times tokens, for each rank. That is a few minutes on an H100, which repay the compilation."""
FP8_CAPABILITY = (8, 9)


def is_wanted(spec: JobSpec, plan: Estimate, lengths: Indices) -> bool:
    """`lengths` are those of an epoch's examples."""
    if not spec.training.chooses_to_compile:
        return spec.training.compile
    tokens = float(lengths.sum()) * plan.steps / plan.steps_per_epoch
    return plan.on_gpu and plan.precision == "bf16" and plan.parameters * tokens / spec.ranks >= WORTHWHILE


def has_compiler() -> bool:
    return bool(shutil.which(_compiler()))


def check(spec: JobSpec, device: torch.device) -> None:
    training = spec.training
    if training.compile and not has_compiler():
        raise BadInput(
            f"spec.training.compile: torch.compile needs {_compiler()}, which is not installed. Remove the "
            "field, or use an image that has it."
        )
    if not training.fp8:
        return
    if not importlib.util.find_spec("torchao"):
        raise BadInput(
            "spec.training.fp8 needs torchao, which is not installed. Install steadytune[fp8], or use an "
            "image that was built with that extra."
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise BadInput(
            f"spec.training.fp8: the {torch.cuda.get_device_name(device)} has no FP8. Remove the field, or "
            "keep the job on newer GPUs, such as the H100, with a nodeSelector in spec.podTemplate."
        )


def _compiler() -> str:
    return os.environ.get("CXX", "g++")
