"""What NVIDIA's driver says about this machine's GPUs. Asking it touches no CUDA context."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml
from pynvml import NVMLError

# Those that need a reset or a repair. The others, such as 13, 31 and 43, follow from a program's own error.
FATAL_XIDS = {
    48: "a double-bit ECC error",
    62: "a halt of its microcontroller",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "that it has fallen off the bus",
    94: "an uncorrectable ECC error",
    95: "an uncontained ECC error",
    119: "a time-out of its firmware",
    120: "an error in its firmware",
    140: "an unrecovered ECC error",
    143: "a failure to initialize",
}
_UNUSABLE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]
    """The newest CUDA that it supports."""
    gpus: int
    fault: str | None
    """Of the first GPU that it cannot reach."""


def find_driver() -> Driver | None:
    try:
        pynvml.nvmlInit()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        count = pynvml.nvmlDeviceGetCount()
        fault = next(filter(None, map(_why_unreachable, range(count))), None)
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (major, minor), count, fault)
    except NVMLError:
        return None


def _why_unreachable(index: int) -> str | None:
    try:
        pynvml.nvmlDeviceGetHandleByIndex(index)
    except NVMLError as error:
        if error.value in (*_UNUSABLE, pynvml.NVML_ERROR_UNKNOWN):
            return f"The driver cannot reach GPU {index} ({error})."
    return None


class GpuHealth:
    """One GPU, from its first look on. An error from before that is another job's."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._handle: Any = None
        self._events: Any = None
        self._ecc_errors: int | None = None

    def new_fault(self) -> str | None:
        """Since the last look. It may block, as a driver in trouble is slow to answer."""
        found: list[str] = []
        try:
            if self._handle is None:
                self._attach()
            for xid in iter(self._next_xid, None):
                found += [f"reports {FATAL_XIDS[xid]} (Xid {xid})"] if xid in FATAL_XIDS else []
            pynvml.nvmlDeviceGetMemoryInfo(self._handle)  # Every kind of GPU answers this, unless it is lost.
            if self._has_new_ecc_errors():
                found.append("reports an uncorrectable ECC error")
        except NVMLError as error:  # Any other says only that it cannot tell: no driver, or no ECC.
            if error.value in _UNUSABLE:
                found.append(f"is unusable ({error})")
        return f"{self._uuid} {found[0]}." if found else None

    def _has_new_ecc_errors(self) -> bool:
        errors = pynvml.nvmlDeviceGetTotalEccErrors(
            self._handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
        before, self._ecc_errors = self._ecc_errors, errors
        return before is not None and errors > before

    def _attach(self) -> None:
        pynvml.nvmlInit()
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        with suppress(NVMLError):  # Some virtual GPUs send no events.
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def _next_xid(self) -> int | None:
        if self._events:
            with suppress(pynvml.NVMLError_Timeout):
                return int(pynvml.nvmlEventSetWait(self._events, 0).eventData)
        return None
