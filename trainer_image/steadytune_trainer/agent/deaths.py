"""Explains the end of a worker that could not say why itself."""

import re
import signal

from steadytune.status.job import HOST_MEMORY_ADVICE, FailureKind
from steadytune_trainer.runtime import gpu_errors

# An exception in one of torch's own threads ends the process. This is what C++ then prints.
_UNCAUGHT = re.compile(r"what\(\): +(.*?)(?:\nException raised from|\nframe #0|\Z)", re.DOTALL)
_WATCHDOG = "watchdog thread terminated with exception: "


def explain_death(code: int, out_of_memory: bool, last_output: str) -> tuple[FailureKind, str]:
    """`out_of_memory` says that the kernel has killed a process of this pod for its memory."""
    if code >= 0:
        return FailureKind.CRASH, f"The worker exited with status {code}."
    if code == -signal.SIGKILL and out_of_memory:
        message = f"The kernel killed the worker for lack of host memory. {HOST_MEMORY_ADVICE}"
        return FailureKind.OUT_OF_MEMORY, message
    if code == -signal.SIGABRT and (uncaught := _UNCAUGHT.findall(last_output)):
        _, by_watchdog, reason = " ".join(uncaught[-1].split()).rpartition(_WATCHDOG)
        text = (
            f"NCCL's watchdog ended the worker: {reason}" if by_watchdog else f"The worker aborted: {reason}"
        )
        return gpu_errors.diagnose(text) or (FailureKind.CRASH, text)
    return FailureKind.CRASH, f"The worker was killed by signal {-code} ({signal.strsignal(-code)})."
