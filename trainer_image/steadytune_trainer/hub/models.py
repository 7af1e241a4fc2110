"""Pins a model to a commit, fills the cache with it once, and words what the hub refuses."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree, get_token
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from steadytune import spec
from steadytune.store import files
from steadytune_trainer.hub import Tell, cache
from steadytune_trainer.hub.cache import CachedCommit, HubListing, Sizes
from steadytune_trainer.hub.client import connected, status_of, unavailable
from steadytune_trainer.hub.downloads import Downloads
from steadytune_trainer.hub.errors import BadModel
from steadytune_trainer.hub.remote import Remote, commit_of
from steadytune_trainer.hub.retries import Fault, Patience, configured_patience
from steadytune_trainer.hub.selection import (
    CONFIG,
    EVERYTHING,
    INDEX,
    PROCESSOR_NAMES,
    USUAL_NAMES,
    Selection,
    named_by,
    no_config,
)

_TOKEN = "spec.model.tokenSecret (in a local run: HF_TOKEN or `hf auth login`)"
_OTHER_WAY = "copy the model into a folder and name that"
_LISTING_SECONDS = 30  # We can do without a listing, and the hub limits its API more tightly than its files.


class HubModel:
    def __init__(self, model: spec.Model, selection: Selection, tell: Tell, not_here: str) -> None:
        """`not_here` begins the message for a name that the hub does not know either."""
        self._model, self._selection, self._tell, self._not_here = model, selection, tell, not_here

    def pin(self) -> str:
        """The revision's commit. Asking also shows whether this job may read a model that is cached."""
        name, revision = self._model.name, self._model.revision
        cached = cache.cached_commit(name, revision)
        usable = cached if cached and self._is_usable(CachedCommit(name, cached)) else None
        patience = Patience(name, 0 if usable else configured_patience(), self._tell)
        try:
            with connected(patience, self._explain, known_hub=False):
                commit = commit_of(name, revision)
        except Fault as fault:
            if usable:
                self._tell(f"Using {name} from the cache, as {fault}.")
                return usable
            if cached and CachedCommit(name, cached).path.exists():
                raise self._lacking(fault) from None
            problem = f"{self._not_here}, and the hub did not supply it"
            if fault.passing:
                raise unavailable(f"spec.model.name: {problem}", fault, _OTHER_WAY) from None
            raise BadModel(
                f"{problem} ({fault}). Check the name, set HF_ENDPOINT to a hub that has it, or {_OTHER_WAY}."
            ) from None
        cache.remember_commit(name, revision, commit)
        return commit

    def fill(self, commit: str) -> Path:
        cached = CachedCommit(self._model.name, commit)
        inventory = _any_inventory(cached)
        if self._is_filled(inventory) and not cached.missing(self._wanted(inventory)):
            return cached.path
        if self._is_usable(cached):  # Another tool put it there.
            if self._selection.recorded:
                return cached.path
            try:  # The remaining files and an inventory are worth one try, but no wait.
                self._complete(cached, seconds=0)
            except Fault:
                pass
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EACCES):
                    raise
            if self._is_usable(cached):
                return cached.path
        try:
            self._complete(cached, configured_patience())
        except Fault as fault:
            raise self._lacking(fault) from None
        return cached.path

    def _complete(self, cached: CachedCommit, seconds: float) -> None:
        downloads = Downloads(cached, self._tell)
        with downloads.turn(lambda: self._wanted(cached.inventory())) as write:
            inventory = cached.inventory()
            if self._is_filled(inventory) and downloads.await_files(self._wanted(inventory), inventory.time):
                return
            patience = downloads.patience(seconds)
            with connected(patience, self._explain):
                remote = Remote(self._model, cached.commit)
            if not inventory.sizes or self._selection.lacks_weights(inventory.sizes):
                inventory.sizes = self._list(remote, downloads.patience(min(seconds, _LISTING_SECONDS)))
                inventory.probed = not inventory.sizes
            with connected(patience, self._explain):
                self._download(cached, remote, inventory, write, downloads, patience)

    def _list(self, remote: Remote, patience: Patience) -> Sizes:
        """Empty unless the hub lists a whole model."""
        try:
            with connected(patience, self._explain):
                names = EVERYTHING.among(remote.listing())
        except Fault:
            if not patience.seconds:  # One failure does not show that the hub has no listing.
                raise
            return {}
        return dict.fromkeys(names) if CONFIG in names and not EVERYTHING.lacks_weights(names) else {}

    def _download(
        self,
        cached: CachedCommit,
        remote: Remote,
        inventory: HubListing,
        write: Callable[[HubListing], None],
        downloads: Downloads,
        patience: Patience,
    ) -> None:
        """Goes round again for as long as the files name further files that no listing has told of."""
        guesses, asked = set() if inventory.sizes else {*USUAL_NAMES, *PROCESSOR_NAMES}, set[str]()
        while True:
            unsized = {name for name, size in self._wanted(inventory).items() if size is None}
            found = remote.sizes(sorted(unsized | guesses), patience)
            absent = (unsized | guesses) - found.keys()
            if needed := absent & self._selection.essential(inventory.sizes, cached.path):
                raise Fault(f"it lacks {min(needed)}", passing=False)
            kept = {name: size for name, size in inventory.sizes.items() if name not in unsized}
            inventory.sizes = kept | found
            wanted = self._wanted(inventory)
            inventory.filled -= set(cached.missing(wanted))
            write(inventory)
            inventory.sizes |= downloads.fetch(wanted, remote.revision, patience)
            asked |= guesses
            naming = wanted if inventory.probed else wanted.keys() & {INDEX}
            named = {other for name in naming for other in named_by(cached.path / name)}
            if not (guesses := named - asked - inventory.sizes.keys()):
                break
        inventory.filled, inventory.time = inventory.filled | wanted.keys(), time.time()
        write(inventory)

    def _wanted(self, inventory: HubListing) -> Sizes:
        return {name: inventory.sizes.get(name) for name in self._selection.among(inventory.sizes)}

    def _is_filled(self, inventory: HubListing) -> bool:
        listed = inventory.sizes and not self._selection.lacks_weights(inventory.sizes)
        return bool(listed) and inventory.filled >= self._wanted(inventory).keys()

    def _is_usable(self, cached: CachedCommit) -> bool:
        """Whether the cache holds enough to load the model, as far as can be told without the hub."""
        sizes = _any_inventory(cached).sizes
        names = {CONFIG, *(sizes or files.list_names(cached.path)), *named_by(cached.path / INDEX)}
        has_tokenizer = any(name.startswith(("tokenizer", "vocab")) for name in names)
        may_be_whole = sizes or has_tokenizer or constants.is_offline_mode()
        if self._selection.lacks_weights(names) or not may_be_whole:
            return False
        essential = self._selection.essential(names, cached.path)
        return not cached.missing({name: sizes.get(name) for name in essential})

    def _lacking(self, fault: Fault) -> Exception:
        problem = f"The cache lacks files of {self._model.name}, and the hub did not supply them"
        return unavailable(problem, fault, _OTHER_WAY)

    def _explain(self, error: Exception) -> BadModel | None:
        name, status = self._model.name, status_of(error)
        if isinstance(error, RevisionNotFoundError):
            return BadModel(f"{name} has no revision {self._model.revision}.", "spec.model.revision")
        if isinstance(error, GatedRepoError):
            problem = "the token given has no access to it" if get_token() else "no token is given"
            return BadModel(
                f"{name} is gated, and {problem}. Accept its terms on the hub, "
                f"and give a token of that account in {_TOKEN}."
            )
        if isinstance(error, RepositoryNotFoundError):
            return BadModel(
                f"{self._not_here}, and the hub shows no such model. Check the name. "
                f"A private model needs a token that may read it, in {_TOKEN}."
            )
        if isinstance(error, RemoteEntryNotFoundError) and error.response.url.path.endswith(f"/{CONFIG}"):
            return no_config(name)
        if status in (401, 403):
            return BadModel(
                f"the hub refuses access to {name} (status {status}). "
                f"Give a valid token that may read it in {_TOKEN}."
            )
        return None


def _any_inventory(cached: CachedCommit) -> HubListing:
    """Ours, or else one from the listing that `hf download` leaves in the cache."""
    if (inventory := cached.inventory()).sizes:
        return inventory
    with suppress(CachedRepoTreeNotFoundError):
        sizes: Sizes = {
            each.path: each.size for each in get_cached_repo_tree(cached.name, revision=cached.commit)
        }
        return HubListing(sizes=sizes, filled=set(sizes))
    return HubListing()
