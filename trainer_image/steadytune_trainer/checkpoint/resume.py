"""Finds the newest intact checkpoint, with the ranks sharing the verification, and loads it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from steadytune.errors import BadInput
from steadytune.status import Trouble
from steadytune.store import checkpoints, files, logs
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Damaged, Manifest
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint.load import likeliest_first, read_slices
from steadytune_trainer.checkpoint.read import check_fit
from steadytune_trainer.link import Link
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.wire import Assignment
from steadytune_trainer.worker.group import Group

T = TypeVar("T")

# NFS clients cache listings, and that a name is absent, for up to 60 s by default. So long we wait for a
# file that somebody has seen, or that the run cannot do without.
PATIENT_SECONDS = 90
# Where an older checkpoint will do, waiting for a file that may truly be gone soon costs more than it saves.
BRIEF_SECONDS = 3
_VERIFIER = ThreadPoolExecutor(1, "verify")


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    manifest: Manifest


def _retry(check: Callable[[], T], patience_seconds: float, link: Link) -> T:
    deadline = time.monotonic() + patience_seconds
    while time.monotonic() < deadline:
        with suppress(Damaged, FileNotFoundError):
            return check()
        link.pause(0.1)
    return check()


def await_file(path: Path, link: Link) -> Path:
    """For a file that the leader has seen."""
    _retry(path.stat, PATIENT_SECONDS, link)
    return path


def find(
    assignment: Assignment,
    record: RunRecord,
    group: Group,
    link: Link,
    meanwhile: Callable[[Origin], None] = lambda _: None,
) -> Origin | None:
    """Collective. None only if the run has no checkpoint: with damaged ones alone, it fails.

    `meanwhile` is called with each candidate, while a thread verifies it.
    """
    search = _Search(assignment, record, link)
    while origin := group.from_leader(search.next_candidate):
        if (problem := verify(origin, group, link, meanwhile)) is None:
            if group.is_leader:
                origin.checkpoint.note_damage(None)
            return origin
        if group.is_leader:
            search.reject(origin.checkpoint, problem)
    return None


def verify(
    origin: Origin, group: Group, link: Link, meanwhile: Callable[[Origin], None] = lambda _: None
) -> Damaged | OSError | None:
    """Collective. Each rank hashes its share of the shards."""
    checking = _VERIFIER.submit(_check_share, origin, group, link)
    meanwhile(origin)
    link.enter("loading", f"Verifying the checkpoint at step {origin.manifest.step}.")
    return next(filter(None, group.gather(checking.result())), None)


def _check_share(origin: Origin, group: Group, link: Link) -> Damaged | OSError | None:
    checkpoint, manifest = origin.checkpoint, origin.manifest
    try:
        _retry(partial(checkpoint.check_missing, manifest), PATIENT_SECONDS, link)
        checkpoint.check_strangers(manifest)
        for shard in manifest.files[group.rank :: group.size]:
            checkpoint.check_shard(shard, link.tick)
    except (Damaged, OSError) as problem:
        return problem
    return None


class _Search:
    """The leader's walk from the newest checkpoint back."""

    def __init__(self, assignment: Assignment, record: RunRecord, link: Link) -> None:
        self._claim, self._record, self._link = assignment.claim, record, link
        self._rejected: dict[Checkpoint, Damaged | OSError] = {}
        known = assignment.launch.checkpoint
        self._may_be_late = known is not None
        self._promised = {Checkpoint.of(self._claim.folder, known.attempt, known.step)} if known else set()

    def next_candidate(self) -> Origin | None:
        self._promised = self._promised or self._last_logged()
        while (
            untried := {*checkpoints.committed(self._claim.folder), *self._promised} - self._rejected.keys()
        ):
            checkpoint = max(untried)
            last_hope = self._may_be_late and untried == self._promised and not checkpoint.path.exists()
            try:
                return self._open(checkpoint, PATIENT_SECONDS if last_hope else BRIEF_SECONDS)
            except (Damaged, OSError) as problem:
                self.reject(checkpoint, problem)
        for reason in self._rejected.values():
            if isinstance(reason, OSError):  # It may pass, so it gets a restart.
                raise reason
        if self._rejected:
            found = "; ".join(f"{each.path.name}: {problem}" for each, problem in self._rejected.items())
            raise BadInput(
                f"The run has checkpoints, but none is intact ({found}). "
                "Restore one from a copy, or start afresh as a new job in a new folder."
            )
        return None

    def _last_logged(self) -> set[Checkpoint]:
        folder = self._claim.folder
        commits = [line["details"] for line in logs.read_lines(folder.events) if line["type"] == "commit"]
        return {Checkpoint.of(folder, last["attempt"], last["step"]) for last in commits[-1:]}

    def _open(self, checkpoint: Checkpoint, patience_seconds: float) -> Origin:
        with suppress(FileNotFoundError):
            _retry((checkpoint.path / checkpoints.MANIFEST).stat, patience_seconds, self._link)
        manifest = checkpoint.read_manifest()
        manifest.check_recipe(self._record.fingerprints.recipe)
        for shard in manifest.files:
            try:
                _retry((checkpoint.path / shard.name).stat, BRIEF_SECONDS, self._link)
            except FileNotFoundError:
                raise Damaged(f"{shard.name} is missing") from None
        return Origin(checkpoint, manifest)

    def reject(self, checkpoint: Checkpoint, problem: Damaged | OSError) -> None:
        self._rejected[checkpoint] = problem
        reason = files.explain(problem) if isinstance(problem, OSError) else f"{problem}."
        message = f"The checkpoint at step {checkpoint.step} is damaged and is skipped: {reason}"
        self._claim.check()
        checkpoint.note_damage(reason)
        self._link.set_trouble(Trouble.CHECKPOINT_DAMAGED, message)
        self._link.event("damaged", message, step=checkpoint.step, path=f"checkpoints/{checkpoint.path.name}")


def find_unexported(assignment: Assignment, record: RunRecord, link: Link) -> Origin | None:
    """For the leader of a run without checkpoints: the weights that an attempt died exporting."""
    folder = assignment.claim.folder
    for path in sorted(folder.attempts.glob("*/scratch/weights-*"), reverse=True):
        with suppress(Damaged):
            weights = Checkpoint.for_export(folder, int(path.parts[-3]), int(path.name.rpartition("-")[2]))
            manifest = weights.verify(link.tick)
            manifest.check_recipe(record.fingerprints.recipe)
            return Origin(weights, manifest)
    return None


def load(origin: Origin, state: dict[str, torch.Tensor], link: Link, grid: Grid, rank: int) -> None:
    """Not collective."""
    check_fit(origin.manifest, state)
    shards = likeliest_first(origin.manifest.files, rank, grid)
    read_slices(state, (origin.checkpoint.path / shard.name for shard in shards), link.tick)
