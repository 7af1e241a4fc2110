"""Tells what kind of failure an exception is."""

import re
from datetime import UTC, datetime

import torch
import torch.distributed as dist

from steadytune.errors import BadInput
from steadytune.status import HOST_MEMORY_ADVICE, Failure, FailureKind
from steadytune.store import files
from steadytune_trainer.wire import Heartbeat

GPU_MEMORY_ADVICE = (
    "Lower spec.training.microBatchTokens (and spec.data.maxLength if that is higher), "
    "set spec.training.activationCheckpointing, or add GPUs."
)
# gloo raises plain RuntimeErrors.
_LOST_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|Gloo connectFullMesh|ncclRemoteError"
)
_HARDWARE = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|ECC error|NCCL")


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
    if isinstance(error, torch.OutOfMemoryError):
        return FailureKind.OUT_OF_MEMORY, f"The GPU ran out of memory. {GPU_MEMORY_ADVICE} {text}", True
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return FailureKind.OUT_OF_MEMORY, f"The host ran out of memory. {HOST_MEMORY_ADVICE} {text}", True
    if isinstance(error, dist.DistError | ConnectionError) or _LOST_PEER.search(text):
        return FailureKind.NETWORK, f"The connection between ranks failed. {text}", False
    if isinstance(error, OSError) and error.errno:
        return FailureKind.STORAGE, files.explain(error), False
    if "(os error " in text:  # From safetensors or tokenizers, which have no OSError.
        return FailureKind.STORAGE, text, False
    return FailureKind.CRASH, text, not _HARDWARE.search(text)
