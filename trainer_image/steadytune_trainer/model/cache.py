"""One commit of a model in the Hugging Face cache, which many pods and jobs share.

The layout is the hub library's own. We add a receipt, written once the files are durable, so that nobody
needs the hub to tell whether they are all there.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from steadytune.records import Record
from steadytune.store import files

# NFS clients cache listings, and that a name is absent, for up to 60 s by default.
LATE_SECONDS = 90
LOOK_SECONDS = 0.2


class Receipt(Record):
    sizes: dict[str, int] = {}
    """Of all the commit's files, as the hub lists them."""
    filled: set[str] = set()
    time: float = 0
    """When the last of those was filled."""


class Snapshot:
    def __init__(self, name: str, commit: str) -> None:
        self.name, self.commit = name, commit
        self.repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self.path = self.repository / "snapshots" / commit
        self._receipt = self.repository / f".steadytune-{commit}.json"
        self._parts_at_first = self._parts()

    def receipt(self) -> Receipt:
        try:
            return Receipt.model_validate_json(self._receipt.read_bytes())
        except (FileNotFoundError, ValueError):
            return Receipt()

    def missing(self, sizes: dict[str, int]) -> list[str]:
        """Files that are absent, cut short, or not yet in the listing that the model is loaded by."""
        listed = set(files.list_names(self.path))
        return [name for name, size in sizes.items() if name not in listed or _size(self.path / name) != size]

    def await_files(self, sizes: dict[str, int], written_at: float, on_wait: Callable[[], None]) -> bool:
        deadline = min(written_at, time.time()) + LATE_SECONDS
        while self.missing(sizes):
            if time.time() > deadline:
                return False
            on_wait()
            time.sleep(LOOK_SECONDS)
        return True

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[Callable[[Receipt], None]]:
        """Yields what writes the receipt. It is its own lock, as locking makes NFS read a file afresh.

        Without locks, two jobs may download the same files, and each puts them in place whole.
        """
        self.repository.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(self._receipt, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            while not files.try_lock(file.fileno()):
                on_wait()
                time.sleep(LOOK_SECONDS)

            def write(receipt: Receipt) -> None:
                file.seek(0)
                file.truncate(file.write(receipt.model_dump_json().encode()))
                os.fsync(file.fileno())

            yield write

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

    def bytes_present(self, sizes: dict[str, int]) -> int:
        """Read from the volume, so that it also shows how another job's download is going."""
        growing = self._parts().items() - self._parts_at_first.items()
        present = sum(_size(self.path / name) or 0 for name in sizes) + sum(size for _, size in growing)
        return min(present, sum(sizes.values()))

    def sweep(self) -> None:
        """Removes what killed downloads have left. The hub library never reuses it."""
        for path, _ in self._parts().items() & self._parts_at_first.items():
            with suppress(OSError):
                path.unlink()

    def _parts(self) -> dict[Path, int]:
        found = [*self.repository.glob("blobs/*.incomplete"), *self.path.glob(".cache/**/*.incomplete")]
        return {path: _size(path) or 0 for path in found}


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
