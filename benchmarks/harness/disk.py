"""What the disk can do, with nothing of ours in the way."""

import fcntl
import mmap
import os
import time
from contextlib import suppress
from functools import cache

BLOCK_BYTES = 32 << 20
TRIAL_BYTES = 512 << 20


@cache
def block():
    memory = mmap.mmap(-1, BLOCK_BYTES)
    memory.write(os.urandom(BLOCK_BYTES))
    return memory


def write(path, size):
    """From one block that is already in memory, and past the page cache where the file system allows it."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    with path.open("wb", buffering=0) as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        for start in range(0, pages, BLOCK_BYTES):
            file.write(memoryview(block())[: pages - start])
        os.fsync(file.fileno())


def bytes_per_second(folder):
    block()
    path, began = folder / "trial", time.monotonic()
    write(path, TRIAL_BYTES)
    seconds = time.monotonic() - began
    path.unlink()
    return TRIAL_BYTES / seconds


def throttle(bytes_per_second):
    """From now on, this process's fsync returns no sooner than a server of that speed could have the file."""
    sync, synced = os.fsync, {}

    def slow_sync(descriptor):
        began, stat = time.monotonic(), os.fstat(descriptor)
        path = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
        new, synced[path] = stat.st_size - synced.get(path, 0), stat.st_size
        sync(descriptor)
        time.sleep(max(0, began + new / bytes_per_second - time.monotonic()))

    os.fsync = slow_sync
