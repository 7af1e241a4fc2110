"""The ranks share the work of verifying a snapshot, or a checkpoint whose files may be slow to show."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from steadytune.protocol import WorkerPhase
from steadytune.store.manifest import Damaged
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.tiers.client import Unreachable
from steadytune_trainer.tiers.messages import MISMATCH

T = TypeVar("T")

# NFS clients cache listings, and that a name is absent, for up to 60 s by default. So long we wait for a
# file that somebody has seen, or that the run cannot do without.
PATIENT_SECONDS = 90
_VERIFIER = ThreadPoolExecutor(1, "verify")


class DamagedCopy(Damaged):
    """Its arguments are the damage, the shard and the node. Another node may have an intact copy."""


Verify = Callable[[Origin], Damaged | OSError | None]


def choose_together(
    choose: Callable[[Verify], T],
    agents: Agents,
    context: CommonContext,
    meanwhile: Callable[[Origin], None] = lambda _: None,
) -> T:
    """Returns what the leader's `choose` does. All ranks call it, and each hashes a share of a candidate.

    Every rank calls `meanwhile` with each candidate, while a thread does the hashing.
    """
    group, link = context.group, context.link

    def verify(origin: Origin) -> Damaged | OSError | None:
        check = partial(_check_copies, agents) if origin.in_memory else _check_share
        checking = _VERIFIER.submit(check, origin, context)
        meanwhile(origin)
        link.enter(WorkerPhase.LOADING, f"Verifying {origin.describe()}.")
        return next(filter(None, group.gather(checking.result())), None)

    def lead() -> T:
        chosen = choose(lambda origin: verify(group.broadcast(origin)))
        group.broadcast(None)
        return chosen

    while not group.is_leader and (candidate := group.broadcast()):
        verify(candidate)
    return group.from_leader(lead)


def _check_copies(agents: Agents, origin: Origin, context: CommonContext) -> Damaged | OSError | None:
    for node, copy in origin.copies[context.group.rank :: context.group.size]:
        try:
            damage = None if agents.peer(node).is_intact(copy.note.shard) else MISMATCH
        except Unreachable as error:
            damage = f"it cannot be read. {error}".removesuffix(".")
        if damage:
            return DamagedCopy(damage, copy.note.shard, node)
        context.link.tick()
    return None


def _check_share(origin: Origin, context: CommonContext) -> Damaged | OSError | None:
    checkpoint, manifest, group, link = origin.checkpoint, origin.manifest, context.group, context.link
    try:
        retry(partial(checkpoint.check_missing, manifest), PATIENT_SECONDS, link)
        checkpoint.check_strangers(manifest)
        for shard in manifest.files[group.rank :: group.size]:
            checkpoint.check_shard(shard, link.tick)
    except (Damaged, OSError) as problem:
        return problem
    return None


def retry(check: Callable[[], T], patience_seconds: float, link: Link) -> T:
    deadline = time.monotonic() + patience_seconds
    while time.monotonic() < deadline:
        with suppress(Damaged, FileNotFoundError):
            return check()
        link.pause(0.1)
    return check()


def await_file(path: Path, link: Link) -> Path:
    """For a file that the leader has seen."""
    retry(path.stat, PATIENT_SECONDS, link)
    return path
