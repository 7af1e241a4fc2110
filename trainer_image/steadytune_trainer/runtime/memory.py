"""What the host, and the container's control group, say about memory."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESS_BYTES = 450e6
"""A worker, or its standby, once it has imported torch and transformers."""
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_MADV_POPULATE_WRITE = 23
_UNLIMITED = 2**62
_LIBC = ctypes.CDLL(None)


class TooFewNodes(Exception):
    """The job would not fit into the memory of the nodes that it has now."""


class _Files(NamedTuple):
    """The names in one version of control groups."""

    limit: str
    held: tuple[str, ...]
    """The entries of `memory.stat` that cannot be reclaimed."""
    kills: str


_VERSIONS = (
    _Files("memory.max", ("anon", "shmem"), "memory.events"),
    _Files("memory.limit_in_bytes", ("total_rss", "total_shmem"), "memory.oom_control"),
)


def own_groups(controller: str, root: Path = CGROUP, membership: Path = MEMBERSHIP) -> list[Path]:
    """Returns the folders of this process's control group and of those above it, the innermost first.

    A privileged container has no namespace for them, so the root that it sees is the node's.
    """
    with suppress(OSError):
        entries = (line.split(":", 2)[1:] for line in membership.read_text().splitlines())
        paths = {name: path.lstrip("/") for names, path in entries for name in names.split(",")}
        top = root / controller if controller in paths else root
        own = top / paths.get(controller, paths.get("", ""))
        return [each for each in (own, *own.parents) if each.is_relative_to(top) and each.is_dir()]
    return []


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def _limits(groups: list[Path] | None) -> Iterator[tuple[Path, _Files, int]]:
    for group, files in product(own_groups("memory") if groups is None else groups, _VERSIONS):
        with suppress(OSError, ValueError):  # It is of the other version, or has no limit.
            if (limit := int((group / files.limit).read_text())) < _UNLIMITED:
                yield group, files, limit


def available_bytes(groups: list[Path] | None = None) -> int:
    available = psutil.virtual_memory().available
    for group, files, limit in _limits(groups):
        with suppress(OSError):
            used = _table(group / "memory.stat")
            available = min(available, limit - sum(used.get(name, 0) for name in files.held))
    return available


def limit_bytes(groups: list[Path] | None = None) -> int:
    return min([psutil.virtual_memory().total, *(limit for *_, limit in _limits(groups))])


def return_large_blocks() -> None:
    """Makes malloc hand freed blocks of a megabyte or more back to the kernel. It costs page faults."""
    _LIBC.mallopt(_MMAP_THRESHOLD, 1 << 20)
    _LIBC.mallopt(_MMAP_MAX, 1 << 16)


def keep_freed_blocks() -> None:
    """Makes malloc reuse freed blocks of any size. Else each pass faults its activations' pages in anew."""
    _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    _LIBC.mallopt(_MMAP_MAX, 0)


def oom_kills() -> int:
    for group, files in product(own_groups("memory")[:1], _VERSIONS):
        with suppress(OSError):
            return _table(group / files.kills).get("oom_kill", 0)
    return 0


def populate(address: int, size: int) -> None:
    """Maps the pages of a shared mapping now. Unlike `MAP_POPULATE`, it lets other threads run meanwhile.

    Kernels before 5.14 refuse, and then map each page at its first use.
    """
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)
