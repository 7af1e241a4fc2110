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
