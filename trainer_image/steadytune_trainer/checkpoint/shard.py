"""Writes a snapshot to the volume as a shard."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from steadytune.store.manifest import Shard

# Through the page cache, syncing as we go keeps the last sync short enough to tell from a stuck one.
SYNC_BYTES = 256 << 20


def write_shard(
    path: Path, blocks: Iterable[tuple[memoryview, int]], on_progress: Callable[[int], None]
) -> Shard:
    """Takes what `Snapshot.blocks` gives, and returns once it is durable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hasher, size, synced = xxhash.xxh3_64(), 0, 0
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        # O_DIRECT spares the CPU a copy, and the pod's memory limit the page cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        for block, length in blocks:
            hasher.update(block[:length])
            _write(descriptor, block, length, size)
            size += length
            if size - synced >= SYNC_BYTES:
                os.fsync(descriptor)
                synced = size
            on_progress(size)
        if os.fstat(descriptor).st_size > size:
            os.ftruncate(descriptor, size)  # safetensors rejects the padding.
        os.fsync(descriptor)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)
    return Shard(name=path.name, bytes=size, xxh3=hasher.hexdigest())


def _write(descriptor: int, block: memoryview, length: int, offset: int) -> None:
    done = 0
    while done < length:
        direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        try:
            done += os.pwrite(descriptor, block[done:] if direct else block[done:length], offset + done)
        except OSError as error:
            if not (direct and error.errno == errno.EINVAL):
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # Some mounts take the flag and refuse the write.
