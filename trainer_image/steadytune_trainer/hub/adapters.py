"""Fills the cache with a PEFT adapter, and words what the hub refuses."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.errors import (
    GatedRepoError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from steadytune.errors import BadInput
from steadytune_trainer.hub import Tell, cache
from steadytune_trainer.hub.client import connected, unavailable
from steadytune_trainer.hub.downloads import Downloads
from steadytune_trainer.hub.remote import commit_of, look_up_optional
from steadytune_trainer.hub.retries import Fault, Patience, configured_patience

_OTHER_WAY = "copy the adapter into a folder and name that"


def fetch(
    name: str, revision: str, files: list[str], optional: Sequence[str], not_here: str, tell: Tell
) -> Path:
    """The folder that then has the `files`, and any of the `optional` ones. `not_here` begins an error."""

    def explain(error: Exception) -> BadInput | None:
        if isinstance(error, RevisionNotFoundError):
            return BadInput(
                f"{not_here}, and {name} has no revision {revision}. Name a branch, tag or commit."
            )
        if isinstance(error, RemoteEntryNotFoundError):
            return BadInput(f"{not_here}, and {name} lacks {' or '.join(files)}. Name an adapter with both.")
        if isinstance(error, GatedRepoError | RepositoryNotFoundError):
            return BadInput(
                f"{not_here}, and the hub shows no such adapter. Check the name. A private or gated one "
                "needs a token, in spec.model.tokenSecret (in a local run: HF_TOKEN)."
            )
        return None

    wanted, known = cache.Sizes.fromkeys(files), cache.cached_commit(name, revision)
    usable = known and not cache.CachedCommit(name, known).missing(wanted)
    patience = Patience(name, 0 if usable else configured_patience(), tell)
    try:
        with connected(patience, explain, known_hub=False):
            commit = commit_of(name, revision, files[0])
            wanted |= {each: None for each in optional if look_up_optional(name, revision, each)}
        if (cached := cache.CachedCommit(name, commit)).missing(wanted):
            downloads = Downloads(cached, tell)
            with downloads.turn(lambda: wanted):
                patience = downloads.patience(configured_patience())
                with connected(patience, explain):
                    downloads.fetch(wanted, revision, patience)
    except Fault as fault:
        if known and usable:
            return cache.CachedCommit(name, known).path
        problem = f"{not_here}, and the hub did not supply it"
        if fault.passing:
            raise unavailable(problem, fault, _OTHER_WAY) from None
        raise BadInput(f"{problem} ({fault}). Check the name, or {_OTHER_WAY}.") from None
    cache.remember_commit(name, revision, commit)
    return cached.path
