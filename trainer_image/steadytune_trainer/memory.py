"""What the host, and the container's control group, say about memory."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
_MMAP_THRESHOLD = -3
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
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)


def oom_kills(cgroup: Path = CGROUP) -> int:
    for *_, events in _FILES:
        with suppress(OSError):
            return _table(cgroup / events).get("oom_kill", 0)
    return 0
