"""Keeps a second job out of a folder while the first is alive.

Each agent has a shared lock on a file named after its job. The kernel (or the NFS server) drops it when
the agent dies, and a copy of the folder carries none, so there is mostly nothing to wait out. NFSv3 keeps
the lock of a machine that has died, so a job also touches a file, and its lock lapses when that stops.
On a mount without locks, attempts still fence each other.
"""

import errno
import fcntl
import os
import random
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.folder import RunFolder

BEAT_SECONDS, LAPSE_SECONDS = 15, 120
_TRIES = 5


class FolderBusy(BadInput):
    pass


def hold(folder: RunFolder, job: str, field: str) -> int:
    """Returns a descriptor that holds the folder until it is closed. `field` is where the user chose it."""
    try:
        folder.check(field)
        now = try_volume(folder, field)
        # Two jobs that start together may both step back, and so may one that meets another's probe.
        for tries in range(1, _TRIES + 1):
            if not (other := _live_other(folder, job, now, tidy=False)):
                _touch(beat := _beat_of(folder, job), os.O_CREAT)
                # Our own file is locked against us only by a probe. One that lasts is a dead machine's.
                descriptor = _lock(folder.holders / job, os.O_CREAT, fcntl.LOCK_SH, insist=tries == _TRIES)
                if descriptor is not None and not (other := _live_other(folder, job, now, tidy=True)):
                    threading.Thread(target=_keep_beating, args=(beat,), name="holding", daemon=True).start()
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
        f"{field}: another live job is using {folder.path}. Let it end, stop it, or choose another folder. "
        f"If its machine has died, wait {LAPSE_SECONDS // 60} minutes or remove holders/{other}."
    )


def release(folder: RunFolder, job: str) -> None:
    """For a job's last agent. A node that is cut off would hold the folder for as long as it runs."""
    with suppress(OSError):
        (folder.holders / job).unlink()


def try_volume(folder: RunFolder, field: str) -> float:
    """Writes and appends as the logs do. Returns the time on the volume's own clock."""
    folder.holders.mkdir(parents=True, exist_ok=True)
    probe = folder.holders / f".probe-{os.urandom(8).hex()}"
    try:
        files.create(probe, bytes(1 << 16))
        try:
            with probe.open("ab") as file:
                file.write(b"\n")
        except OSError as error:
            if error.errno not in (*files.UNSUPPORTED, errno.EBADF):
                raise
            raise BadInput(
                f"{field}: the volume of {folder.path} cannot append to a file ({error.strerror}), and a run "
                "needs that. Mountpoint for S3 is such a volume. Choose a file system, such as EFS or FSx."
            ) from None
        return probe.stat().st_mtime
    finally:
        with suppress(OSError):
            probe.unlink()


def is_held(folder: RunFolder) -> bool:
    """Whether a live job is using the folder."""
    return bool(_live_other(folder, "", time.time(), tidy=False))


def _live_other(folder: RunFolder, job: str, now: float, tidy: bool) -> str | None:
    """With `tidy`, which is safe only while we have our own lock, dead jobs' files are removed."""
    for name in files.list_names(folder.holders):
        if name == job or name.startswith("."):
            continue
        with suppress(FileNotFoundError):
            if _is_locked(folder.holders / name) and not _has_lapsed(_beat_of(folder, name), now):
                return name
            for path in (folder.holders / name, _beat_of(folder, name)) if tidy else ():
                with suppress(PermissionError):
                    path.unlink()
    return None


def _is_locked(path: Path) -> bool:
    """One that we may not open, as under SMB or when it is another user's, may be."""
    with suppress(PermissionError):
        if (descriptor := _lock(path, 0, fcntl.LOCK_EX)) is not None:
            os.close(descriptor)
            return False
    return True


def _beat_of(folder: RunFolder, job: str) -> Path:
    return folder.holders / f".{job}.alive"


def _has_lapsed(beat: Path, now: float) -> bool:
    """Without the file, a hold never lapses. Opening it gets past NFS's cached times."""
    with suppress(FileNotFoundError, PermissionError), beat.open("rb") as file:
        return now - os.fstat(file.fileno()).st_mtime > LAPSE_SECONDS
    return False


def _touch(beat: Path, flags: int = 0) -> None:
    """By a write, as some mounts let nobody set a file's times."""
    with os.fdopen(os.open(beat, os.O_WRONLY | flags, 0o666), "wb") as file:
        file.write(b"\n")


def _keep_beating(beat: Path) -> None:
    while True:
        time.sleep(BEAT_SECONDS)
        try:
            _touch(beat)
        except FileNotFoundError:
            return
        except OSError:  # The saves report a volume that fails.
            continue


def _lock(path: Path, flags: int, kind: int, insist: bool = False) -> int | None:
    with ExitStack() as unless_locked:
        descriptor = os.open(path, os.O_RDWR | flags, 0o666)
        unless_locked.callback(os.close, descriptor)
        if not (files.try_lock(descriptor, kind) or insist):
            return None
        unless_locked.pop_all()
    return descriptor
