"""File operations that are durable, and that work on network and object-store mounts."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import xxhash

from steadytune.text import printable

BLOCK_BYTES = 8 << 20
# How mounts say that they lack an operation.
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL)
# These say that a place cannot be written to, however long one waits.
FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError for all but one of the processes that try."""
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def publish(path: Path, content: bytes) -> None:
    """Puts a whole new file at `path`. Whoever has the old one open keeps writing to the old one."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        create(draft, content)
        try:
            draft.replace(path)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            # Mounts without rename are object stores, which show a file only once it is whole.
            path.unlink(missing_ok=True)
            create(path, content)
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)
    sync(path.parent)


def replace_folder(draft: Path, target: Path, aside: Path, entry_files: Collection[str]) -> None:
    """Moves `draft` to `target`, and what was there to `aside`.

    Without rename it is copied, and the `entry_files` that make it count go first and come last.
    gcsfuse refuses to rename a folder with the error for too many open files.
    """
    try:
        with suppress(FileNotFoundError):
            target.rename(aside)
        draft.rename(target)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EMFILE):
            raise
        for name in sorted(list_names(target), key=lambda each: each not in entry_files):
            path = target / name
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        target.mkdir(exist_ok=True)
        for path in sorted(draft.rglob("*"), key=lambda each: (each.name in entry_files, each)):
            copy = target / path.relative_to(draft)
            if path.is_dir():
                copy.mkdir()
            else:
                sync(shutil.copyfile(path, copy))
    sync(target)
    sync(target.parent)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """False if another holds it. On a mount without locks, everyone gets it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # SMB gives the second.
            return False
        if error.errno not in (errno.ENOLCK, *UNSUPPORTED):
            raise
    return True


def hash_file(path: Path, on_block: Callable[[], None] = lambda: None) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            hasher.update(block)
            on_block()
    return hasher.hexdigest()


def list_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except FileNotFoundError:
        return []


def explain(error: OSError) -> str:
    """An I/O error in the user's terms."""
    text = printable(f"{error.strerror or error}{f' ({error.filename})' if error.filename else ''}.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{text} Free or add space on the volume, or lower spec.checkpoint.keepLast."
    return text
