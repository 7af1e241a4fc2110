"""Fills the cache from the Hugging Face hub, once, and words what the hub refuses."""

import errno
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, get_cached_repo_tree, get_token, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from steadytune import spec
from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.units import show_bytes
from steadytune_trainer.model.cache import LOOK_SECONDS, Receipt, Snapshot
from steadytune_trainer.model.source import INDEX

Choose = Callable[[Iterable[str]], list[str]]
"""Picks the files that are needed."""
Tell = Callable[[str], None]

_TOKEN = "spec.model.tokenSecret (in a local run: HF_TOKEN or `hf auth login`)"


class Unavailable(OSError):
    """The hub did not answer, or not well. That may pass."""


def resolve(model: spec.Model, not_here: str) -> str:
    """The revision's commit. The hub is also asked whether this job may read it, even if it is cached."""
    api = HfApi()
    with _asking(model, not_here):
        commit = api.resolve_revision(model.name, revision=model.revision).resolved
    with suppress(Unavailable), _asking(model, not_here):
        api.get_hf_file_metadata(url=hf_hub_url(model.name, "config.json", revision=commit))
    return commit


def fill(model: spec.Model, commit: str, choose: Choose, tell: Tell, not_here: str) -> Path:
    snapshot = Snapshot(model.name, commit)
    receipt = _any_receipt(snapshot)
    if _is_filled(receipt, choose) and not snapshot.missing(_wanted(receipt, choose)):
        return snapshot.path
    try:
        _fill_under_lock(snapshot, model, choose, tell, not_here)
    except OSError as error:
        read_only = error.errno in (errno.EROFS, errno.EACCES)
        if (isinstance(error, Unavailable) or read_only) and _was_put_there(snapshot, choose):
            return snapshot.path
        if isinstance(error, Unavailable):
            raise Unavailable(f"The cache lacks files of {model.name}, and the hub failed: {error}") from None
        raise
    return snapshot.path


def _any_receipt(snapshot: Snapshot) -> Receipt:
    """Ours, or else one from the listing that `hf download` leaves in the cache."""
    if (receipt := snapshot.receipt()).sizes:
        return receipt
    try:
        listing = get_cached_repo_tree(snapshot.name, revision=snapshot.commit)
    except CachedRepoTreeNotFoundError:
        return Receipt()
    sizes = {each.path: each.size for each in listing}
    return Receipt(sizes=sizes, filled=set(sizes))


def _wanted(receipt: Receipt, choose: Choose) -> dict[str, int]:
    return {name: receipt.sizes[name] for name in choose(receipt.sizes)}


def _is_filled(receipt: Receipt, choose: Choose) -> bool:
    return bool(receipt.sizes) and receipt.filled >= set(choose(receipt.sizes))


def _fill_under_lock(
    snapshot: Snapshot, model: spec.Model, choose: Choose, tell: Tell, not_here: str
) -> None:
    shown = ("", 0, 0)

    def show(doing: str, sizes: dict[str, int]) -> None:
        """The caller takes each message as a sign of progress, so a download that stands still sends none."""
        nonlocal shown
        before, shown = shown, (doing, done := snapshot.bytes_present(sizes), total := sum(sizes.values()))
        if shown != before:
            tell(f"{doing} {model.name}: {show_bytes(done)} of {show_bytes(total)}.")

    def show_late() -> None:
        tell(f"Waiting for the volume to show the files of {model.name}.")

    with snapshot.locked(
        lambda: show("Waiting for another download of", _wanted(snapshot.receipt(), choose))
    ) as write:
        receipt = snapshot.receipt()
        if _is_filled(receipt, choose) and snapshot.await_files(
            _wanted(receipt, choose), receipt.time, show_late
        ):
            return
        if not receipt.sizes:
            with _asking(model, not_here):
                listing = HfApi().list_repo_tree(model.name, revision=snapshot.commit)
                receipt.sizes = {each.path: each.size for each in listing if isinstance(each, RepoFile)}
        wanted = _wanted(receipt, choose)
        receipt.filled -= set(snapshot.missing(wanted))
        write(receipt)
        with _repeating(lambda: show("Downloading", wanted)):
            _download(snapshot, model, wanted, not_here)
        receipt.filled, receipt.time = receipt.filled | wanted.keys(), time.time()
        write(receipt)
        if not snapshot.await_files(wanted, receipt.time, show_late):
            path = snapshot.path / snapshot.missing(wanted)[0]
            raise OSError(errno.ESTALE, "The volume does not show a file that was downloaded", str(path))


def _download(snapshot: Snapshot, model: spec.Model, wanted: dict[str, int], not_here: str) -> None:
    for path in (snapshot.path / name for name in wanted):
        # The library would take a file that was cut short for whole, and so too the blob that it links to.
        if path.exists() and path.stat().st_size != wanted[path.name]:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
    # The library's cache needs rename. A plain folder does not.
    plain = None if snapshot.can_rename() else snapshot.path
    try:
        with _asking(model, not_here):
            snapshot_download(model.name, revision=snapshot.commit, allow_patterns=[*wanted], local_dir=plain)
    finally:
        snapshot.sweep()
    snapshot.path.mkdir(parents=True, exist_ok=True)
    for path in [*(snapshot.path / name for name in wanted), snapshot.path]:
        files.sync(path)


def _was_put_there(snapshot: Snapshot, choose: Choose) -> bool:
    """Whether the cache holds the model, as far as can be told without the hub."""
    if wanted := _wanted(_any_receipt(snapshot), choose):
        return not snapshot.missing(wanted)
    needed = {"config.json"}
    if (index := snapshot.path / INDEX).exists():
        needed |= set(json.loads(index.read_bytes())["weight_map"].values())
    elif not (snapshot.path / "model.safetensors").exists():
        needed.add(INDEX)
    return all((snapshot.path / name).is_file() for name in choose(needed))


@contextmanager
def _asking(model: spec.Model, not_here: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # The volume's fault.
            raise
        raise _explain(error, model, not_here) from None


def _explain(error: BaseException, model: spec.Model, not_here: str) -> Exception:
    token = get_token()
    cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
    status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
    if isinstance(cause, RevisionNotFoundError):
        return BadInput(f"spec.model.revision: {model.name} has no revision {model.revision}.")
    if isinstance(cause, GatedRepoError):
        problem = "the token given has no access to it" if token else "no token is given"
        return BadInput(
            f"spec.model.name: {model.name} is gated, and {problem}. Accept its terms on the hub, "
            f"and give a token of that account in {_TOKEN}."
        )
    if isinstance(cause, RepositoryNotFoundError):
        return BadInput(
            f"{not_here}, and the hub shows no such model. Check the name. "
            f"A private model needs a token that may read it, in {_TOKEN}."
        )
    if status in (401, 403):
        return BadInput(
            f"spec.model.name: the hub refuses access to {model.name} (status {status}). "
            f"Give a valid token that may read it in {_TOKEN}."
        )
    # A download's address carries a signature.
    reason = re.sub(r"\?\S+", "", " ".join(str(cause).split()) or type(cause).__name__)
    return Unavailable(f"{reason.replace(token, '***') if token else reason:.200}")


@contextmanager
def _repeating(call: Callable[[], None]) -> Iterator[None]:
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
