"""Keeps a second job out of a folder while the first is alive.

Each agent has a shared lock on a file named after its job. The kernel (or the NFS server) drops it when
the agent dies, and a copy of the folder carries none, so there is no lease to wait out. On a mount
without locks, attempts still fence each other.
"""

import fcntl
import os
import random
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.folder import RunFolder


class FolderBusy(BadInput):
    pass


def hold(folder: RunFolder, job: str, field: str) -> int:
    """Returns a descriptor that holds the folder until it is closed. `field` is where the user chose it."""
    try:
        if names := folder.in_the_way():
            raise BadInput(
                f"{field}: {folder.path} is not a run folder, and a run would overwrite its "
                f"{', '.join(names)}. Choose a new or empty folder."
            )
        # Two jobs that start together may both step back, and so may one that meets another's probe.
        for _ in range(5):
            if not _live_others(folder, job, tidy=False):
                folder.holders.mkdir(parents=True, exist_ok=True)
                descriptor = _lock(folder.holders / job, os.O_CREAT, fcntl.LOCK_SH)
                if descriptor is not None and not _live_others(folder, job, tidy=True):
                    return descriptor
                if descriptor is not None:
                    os.close(descriptor)
            time.sleep(random.uniform(0.02, 0.2))
    except OSError as error:
        if error.errno in files.FORBIDDEN:
            raise BadInput(
                f"{field}: user {os.getuid()} cannot write to {folder.path}: {error.strerror}. Choose a "
                "writable folder or change its owner; in a cluster, you can also set runAsUser or fsGroup "
                "in spec.podTemplate.spec.securityContext."
            ) from None
        raise
    raise FolderBusy(
        f"{field}: another live job is using {folder.path}. Let it end, stop it, or choose another folder."
    )


def is_held(folder: RunFolder) -> bool:
    """Whether a live job is using the folder. Raises OSError for one who may not write to it."""
    return _live_others(folder, "", tidy=False)


def _live_others(folder: RunFolder, job: str, tidy: bool) -> bool:
    """With `tidy`, which is safe only while we have our own lock, dead jobs' files are removed."""
    for name in files.list_names(folder.holders):
        if name == job or name.startswith("."):
            continue
        with suppress(FileNotFoundError):
            descriptor = _lock(folder.holders / name, 0, fcntl.LOCK_EX)
            if descriptor is None:
                return True
            os.close(descriptor)
            if tidy:
                (folder.holders / name).unlink()
    return False


def _lock(path: Path, flags: int, kind: int) -> int | None:
    with ExitStack() as unless_locked:
        descriptor = os.open(path, os.O_RDWR | flags, 0o666)
        unless_locked.callback(os.close, descriptor)
        if not files.try_lock(descriptor, kind):
            return None
        unless_locked.pop_all()
    return descriptor
