"""Tells what kind of failure an exception is."""

from datetime import UTC, datetime

import torch
import torch.distributed as dist

from steadytune.errors import BadInput, Diverged
from steadytune.status.job import HOST_MEMORY_ADVICE, Failure, FailureKind
from steadytune.store import files
from steadytune_trainer.hub.errors import Unavailable
from steadytune_trainer.runtime import gpu_errors
from steadytune_trainer.runtime.memory import TooFewNodes
from steadytune_trainer.runtime.wire import Heartbeat


def classify(error: BaseException, rank: int, where: Heartbeat) -> Failure:
    kind, message, repeatable = _read(error)
    return Failure(
        kind=kind,
        message=message,
        time=datetime.now(UTC),
        rank=rank,
        phase=where.phase,
        step=where.step,
        repeatable=repeatable,
    )


def _read(error: BaseException) -> tuple[FailureKind, str, bool]:
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if isinstance(error, BadInput):
        return FailureKind.BAD_INPUT, str(error), True
    if isinstance(error, Diverged):
        return FailureKind.DIVERGED, str(error), True
    if isinstance(error, Unavailable):
        return FailureKind.HUB, str(error), False
    if isinstance(error, gpu_errors.HardwareFault):
        return FailureKind.HARDWARE, str(error), False
    if isinstance(error, TooFewNodes):
        return FailureKind.OUT_OF_MEMORY, str(error), False
    if isinstance(error, torch.OutOfMemoryError):
        return *gpu_errors.out_of_memory(text), True
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return FailureKind.OUT_OF_MEMORY, f"The host ran out of memory. {HOST_MEMORY_ADVICE} {text}", True
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError | ConnectionError):
        return *gpu_errors.lost_connection(text), False
    if isinstance(error, RuntimeError) and (found := gpu_errors.diagnose(text)):
        return *found, found[0] is FailureKind.OUT_OF_MEMORY
    if isinstance(error, OSError) and error.errno:
        return FailureKind.STORAGE, files.explain(error), False
    if "(os error " in text:  # From safetensors or tokenizers, which have no OSError.
        return FailureKind.STORAGE, text, False
    return FailureKind.CRASH, text, not isinstance(error, dist.DistError)
