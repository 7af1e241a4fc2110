"""One commit of a model or a data set in the Hugging Face cache, which many pods and jobs share.

The layout is the hub library's own. We add an inventory, written once the files are durable, so that nobody
needs the hub to tell whether they are all there.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants

from steadytune.records import Record
from steadytune.store import files

# NFS clients cache listings, and that a name is absent, for up to 60 s by default.
LATE_SECONDS = 90
LOOK_SECONDS = 0.2
ABANDONED_SECONDS = 90
"""NFSv3 keeps the lock of a machine that has died. One whose holder does nothing for so long is ignored."""

Sizes = dict[str, int | None]
"""Files by name. A size is None until the hub or the download has told it."""

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class HubListing(Record):
    sizes: Sizes = {}
    """Of the commit's files that some job may want."""
    probed: bool = False
    """The hub lists no files, so these were asked for by name, and their content may name more."""
    filled: set[str] = set()
    time: float = 0
    """When the last of those was filled."""


def is_commit(revision: str) -> bool:
    return bool(_COMMIT.fullmatch(revision))


def cached_commit(name: str, revision: str) -> str | None:
    """What a model's revision was when the hub last answered."""
    if is_commit(revision):
        return revision
    with suppress(OSError, ValueError):
        if is_commit(commit := _reference(name, revision).read_text().strip()):
            return commit
    return None


def remember_commit(name: str, revision: str, commit: str) -> None:
    """It only spares a later run the hub, so a cache that cannot be written is no error."""
    if cached_commit(name, revision) != commit:
        with suppress(OSError):
            (path := _reference(name, revision)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(commit)


def _reference(name: str, revision: str) -> Path:
    parts = (part for part in revision.split("/") if part != "..")
    return _repository(name, "model").joinpath("refs", *parts)


def _repository(name: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"{kind}s--{name.replace('/', '--')}"


class CachedCommit:
    def __init__(self, name: str, commit: str, kind: str = "model") -> None:
        self.name, self.commit, self.kind = name, commit, kind
        self.repository = _repository(name, kind)
        self.path = self.repository / "snapshots" / commit
        self._inventory = self.repository / f".steadytune-{commit}.json"
        self._lock = self._inventory.with_suffix(".lock")
        self._parts_at_first = self._parts()

    def inventory(self) -> HubListing:
        try:
            return HubListing.model_validate_json(self._inventory.read_bytes())
        except (FileNotFoundError, ValueError):
            return HubListing()

    def missing(self, sizes: Sizes) -> list[str]:
        """Files that are absent, cut short, or not yet in the listing that the model is loaded by."""
        folders = {(self.path / name).parent for name in sizes}
        listed = {folder / name for folder in folders for name in files.list_names(folder)}

        def is_whole(path: Path, size: int | None) -> bool:
            return path in listed and (found := _size(path)) is not None and size in (None, found)

        return [name for name, size in sizes.items() if not is_whole(self.path / name, size)]

    @contextmanager
    def locked(self, keeps_waiting: Callable[[], bool]) -> Iterator[Callable[[HubListing], None]]:
        """Yields what writes the inventory. The lock is a file of its own, as SMB lets nobody read that.

        Without the lock, two jobs may download the same files, and each puts them in place whole.
        """
        self.repository.mkdir(parents=True, exist_ok=True)
        with _opened(self._lock) as lock:
            while not files.try_lock(lock.fileno()) and keeps_waiting():
                time.sleep(LOOK_SECONDS)
            with _opened(self._inventory) as file:  # Opening it to write makes NFS look at it afresh.

                def write(inventory: HubListing) -> None:
                    file.seek(0)
                    file.truncate(file.write(inventory.model_dump_json().encode()))
                    os.fsync(file.fileno())

                yield write

    def signal_waiters(self) -> None:
        """Lets those who wait for the lock know that its holder waits for the hub, and is not stuck."""
        with suppress(OSError):
            os.utime(self._lock)

    def last_signal(self) -> float:
        return self._lock.stat().st_mtime

    def can_rename(self) -> bool:
        probe = self.repository / f".probe-{os.urandom(4).hex()}"
        probe.touch()
        try:
            probe = probe.rename(probe.with_suffix(".moved"))
        except OSError as error:
            if error.errno not in files.UNSUPPORTED:
                raise
            return False
        finally:
            probe.unlink()
        return True

    def bytes_present(self, sizes: Sizes) -> int:
        """Read from the volume, so that it also shows how another job's download is going."""
        growing = self._parts().items() - self._parts_at_first.items()
        return sum(_size(self.path / name) or 0 for name in sizes) + sum(size for _, size in growing)

    def sweep(self) -> None:
        """Removes what killed downloads have left. The hub library never reuses it."""
        for path, _ in self._parts().items() & self._parts_at_first.items():
            with suppress(OSError):
                path.unlink()

    def _parts(self) -> dict[Path, int]:
        found = [*self.repository.glob("blobs/*.incomplete"), *self.path.glob(".cache/**/*.incomplete")]
        return {path: _size(path) or 0 for path in found}


def _opened(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
