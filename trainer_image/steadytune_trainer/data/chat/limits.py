"""Bounds a template's time and memory. Jinja's sandbox keeps it from the system, but not from using it up."""

import resource
import signal
import threading
import time
from pathlib import Path

from steadytune.errors import BadInput

MOST_SECONDS = 5
MOST_BYTES = 512 << 20


class Runaway(BaseException):
    """No Exception, as Jinja and transformers catch some of those and go on."""


class Limits:
    """A context for rendering. Only the main thread can be interrupted, and that is where rows are rendered.

    Setting the limits takes as long as a short rendering, so several may share an outer context. Each
    still gets its own time.
    """

    def __init__(self) -> None:
        self._depth, self._began = 0, 0.0

    def __enter__(self) -> None:
        self._depth, self._began = self._depth + 1, time.thread_time()
        if self._depth > 1:
            return
        assert threading.current_thread() is threading.main_thread()
        soft, hard = self._memory = resource.getrlimit(resource.RLIMIT_DATA)
        most = _data_bytes() + MOST_BYTES
        if soft != resource.RLIM_INFINITY:
            most = min(most, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
        self._handler = signal.signal(signal.SIGVTALRM, self._check_time)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 0.1)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._depth -= 1
        if not self._depth:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            resource.setrlimit(resource.RLIMIT_DATA, self._memory)
            signal.signal(signal.SIGVTALRM, self._handler)
        if isinstance(error, MemoryError):
            error = Runaway(f"it takes more than {MOST_BYTES >> 20} MiB of memory")
        if isinstance(error, Runaway):
            raise BadInput(
                f"the chat template does not come to an end: {error}. Correct it, or set "
                "spec.model.chatTemplate to a template that does."
            ) from None

    def _check_time(self, *_: object) -> None:
        if time.thread_time() - self._began > MOST_SECONDS:
            raise Runaway(f"it is still running after {MOST_SECONDS} s")


def _data_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
