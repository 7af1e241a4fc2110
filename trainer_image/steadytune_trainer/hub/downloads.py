"""Downloads the files of a model or a data set into the cache, and tells how far that is."""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from steadytune.store import files
from steadytune.units import show_bytes
from steadytune_trainer.hub import Tell, cache
from steadytune_trainer.hub.cache import LOOK_SECONDS, CachedCommit, HubListing, Sizes
from steadytune_trainer.hub.client import describe, in_parallel
from steadytune_trainer.hub.retries import Backoff, Patience


class Downloads:
    """The caller takes each message as a sign of progress, so a download that stands still sends none."""

    def __init__(self, cached: CachedCommit, tell: Tell) -> None:
        self._cached, self._tell = cached, tell
        self._shown: object = None

    @contextmanager
    def turn(self, wanted: Callable[[], Sizes]) -> Iterator[Callable[[HubListing], None]]:
        """Waits until no other job downloads this commit. Yields what writes the inventory."""
        cached, last_sign = self._cached, time.monotonic()

        def keeps_waiting() -> bool:
            nonlocal last_sign
            if self._show("Waiting for another download of", wanted(), cached.last_signal()):
                last_sign = time.monotonic()
            if (left := last_sign + cache.ABANDONED_SECONDS - time.monotonic()) < cache.ABANDONED_SECONDS - 5:
                self._tell(
                    f"Another download of {cached.name} stands still. Ours begins in {max(0, left):.0f} s."
                )
            return left > 0

        with cached.locked(keeps_waiting) as write:
            yield write

    def patience(self, seconds: float) -> Patience:
        """For requests during our turn. Their waits are progress for the jobs behind us too."""

        def tell(sentence: str) -> None:
            self._cached.signal_waiters()
            self._tell(sentence)

        return Patience(self._cached.name, seconds, tell)

    def fetch(self, wanted: Sizes, revision: str, patience: Patience) -> Sizes:
        """Makes the files whole and durable, and returns their sizes."""
        cached = self._cached
        for name, size in wanted.items():
            # The library would take a file that was cut short for whole, and so too its blob.
            if (path := cached.path / name).exists() and size not in (None, path.stat().st_size):
                path.resolve().unlink()
                path.unlink(missing_ok=True)
        # The library's cache needs rename. A plain folder does not.
        plain = None if cached.can_rename() else cached.path

        def download(name: str) -> None:
            backoff = Backoff(patience)
            while True:
                try:
                    hf_hub_download(
                        cached.name, name, repo_type=cached.kind, revision=revision, local_dir=plain
                    )
                    return
                except (HfHubHTTPError, FileNotFoundError):
                    raise
                except (OSError, RuntimeError) as error:  # A wrong size, or Xet, which has its own client.
                    if getattr(error, "errno", None):
                        raise
                    backoff.after(f"the transfer of {name} failed: {describe(error)}")

        try:
            with repeating(lambda: self._show("Downloading", wanted)):
                in_parallel(patience, download, cached.missing(wanted))
        finally:
            cached.sweep()
        if not self.await_files(wanted, time.time()):
            path = cached.path / cached.missing(wanted)[0]
            raise OSError(errno.ESTALE, "The volume does not show a file that was downloaded", str(path))
        paths = {name: cached.path / name for name in wanted}
        for path in [*paths.values(), *{path.parent for path in paths.values()}]:
            files.sync(path)
        return {name: path.stat().st_size for name, path in paths.items()}

    def await_files(self, wanted: Sizes, written_at: float) -> bool:
        deadline = min(written_at, time.time()) + cache.LATE_SECONDS
        while self._cached.missing(wanted):
            if time.time() > deadline:
                return False
            self._tell(f"Waiting for the volume to show the files of {self._cached.name}.")
            time.sleep(LOOK_SECONDS)
        return True

    def _show(self, doing: str, sizes: Sizes, signal: float = 0) -> bool:
        """Returns whether there was news."""
        done = self._cached.bytes_present(sizes)
        if None in sizes.values():
            amount = f"{show_bytes(done)} so far"
        else:
            total = sum(filter(None, sizes.values()))
            amount = f"{show_bytes(done := min(done, total))} of {show_bytes(total)}"
        before, self._shown = self._shown, (doing, done, amount, signal)
        if self._shown != before:
            self._tell(f"{doing} {self._cached.name}: {amount}.")
        return self._shown != before


@contextmanager
def repeating(call: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(LOOK_SECONDS):
            with suppress(OSError):
                call()

    call()
    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    call()
