"""Bounds a template's time and memory. Jinja's sandbox keeps it from the system, but not from using it up."""

import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOST_SECONDS = 5
MOST_BYTES = 512 << 20
_STATM = Path("/proc/self/statm")


class Runaway(BaseException):
    """No Exception, as Jinja and transformers catch some of those and go on."""


@contextmanager
def bounded() -> Iterator[None]:
    """Raises `Runaway`. Only the main thread can be interrupted, and that is where rows are rendered."""
    assert threading.current_thread() is threading.main_thread()
    began = time.thread_time()

    def check_time(*_: object) -> None:
        if time.thread_time() - began > MOST_SECONDS:
            raise Runaway(f"it is still running after {MOST_SECONDS} s")

    data_bytes = int(_STATM.read_bytes().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = data_bytes + MOST_BYTES if soft == resource.RLIM_INFINITY else min(soft, data_bytes + MOST_BYTES)
    handler = signal.signal(signal.SIGVTALRM, check_time)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 0.1)
        yield
    except MemoryError:
        raise Runaway(f"it takes more than {MOST_BYTES >> 20} MiB of memory") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        signal.signal(signal.SIGVTALRM, handler)
