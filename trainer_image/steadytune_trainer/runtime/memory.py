"""What the host, and the container's control group, say about memory."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
PROCESS_BYTES = 450e6
"""A worker, or its standby, once it has imported torch and transformers."""
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# The limit, the statistics, the statistics that cannot be reclaimed, and the kill count: v2, then v1.
_FILES = (
    ("memory.max", "memory.stat", ("anon", "shmem"), "memory.events"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.stat",
        ("total_rss", "total_shmem"),
        "memory/memory.oom_control",
    ),
)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def available_bytes(cgroup: Path = CGROUP) -> int:
    available = psutil.virtual_memory().available
    for limit, statistics, held, _ in _FILES:
        with suppress(OSError, ValueError):  # No such control group, or no limit.
            used = sum(_table(cgroup / statistics).get(name, 0) for name in held)
            return min(available, int((cgroup / limit).read_text()) - used)
    return available


def limit_bytes(cgroup: Path = CGROUP) -> int:
    total = psutil.virtual_memory().total
    for limit, *_ in _FILES:
        with suppress(OSError, ValueError):
            return min(total, int((cgroup / limit).read_text()))
    return total


def return_large_blocks() -> None:
    """Makes malloc hand freed blocks of a megabyte or more back to the kernel. It costs page faults."""
    _tune_malloc({_MMAP_THRESHOLD: 1 << 20, _MMAP_MAX: 1 << 16})


def keep_freed_blocks() -> None:
    """Makes malloc reuse freed blocks of any size. Else each pass faults its activations' pages in anew."""
    _tune_malloc({_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0})


def _tune_malloc(settings: dict[int, int]) -> None:
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)


def oom_kills(cgroup: Path = CGROUP) -> int:
    for *_, events in _FILES:
        with suppress(OSError):
            return _table(cgroup / events).get("oom_kill", 0)
    return 0
