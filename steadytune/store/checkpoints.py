"""Lists, commits and verifies checkpoints. One exists exactly when its manifest does."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.snapshots import Ordered
from steadytune.store import files, ordering
from steadytune.store.attempts import Claim, last_number
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged, Manifest, Shard

MANIFEST = "manifest.json"
DAMAGE_NOTE = "damaged.txt"
SHARD_SUFFIX = ".safetensors"
_NAME = re.compile(r"step-(\d{8,})-attempt-(\d{4,})")


@dataclass(frozen=True)
class Checkpoint(Ordered):
    """The place of a checkpoint, which may be uncommitted."""

    attempt: int
    step: int
    path: Path

    @classmethod
    def of(cls, folder: RunFolder, attempt: int, step: int) -> "Checkpoint":
        return cls(attempt, step, folder.checkpoints / f"step-{step:08}-attempt-{attempt:04}")

    @classmethod
    def for_export(cls, folder: RunFolder, attempt: int, step: int) -> "Checkpoint":
        """Where a run without checkpoints keeps its last weights until they are exported."""
        return cls(attempt, step, folder.scratch(attempt) / f"weights-{step}")

    def is_committed(self) -> bool:
        return (self.path / MANIFEST).exists()

    def read_manifest(self) -> Manifest:
        try:
            manifest = Manifest.unseal((self.path / MANIFEST).read_bytes(), MANIFEST)
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST} is missing") from None
        if (manifest.attempt, manifest.step) != self.order:
            raise Damaged(f"{MANIFEST} belongs to step {manifest.step} of attempt {manifest.attempt}")
        return manifest

    def status(self, manifest: Manifest) -> CheckpointStatus:
        return CheckpointStatus(
            step=self.step,
            attempt=self.attempt,
            path=f"{self.path.parent.name}/{self.path.name}",
            time=manifest.time,
            bytes=sum(shard.bytes for shard in manifest.files),
            eval_loss=next((each.loss for each in manifest.loop.scores if each.step == self.step), None),
            timings=manifest.timings,
        )

    def known_damage(self) -> str | None:
        try:
            return (self.path / DAMAGE_NOTE).read_text(errors="replace").strip() or None
        except FileNotFoundError:
            return None

    def note_damage(self, damage: str | None) -> None:
        """Spares others the verification. It is only a note: a repaired checkpoint is used again."""
        with suppress(OSError):
            if damage:
                (self.path / DAMAGE_NOTE).write_text(damage + "\n")
            else:
                (self.path / DAMAGE_NOTE).unlink(missing_ok=True)

    # torch's reader takes whatever shards are listed, and notices neither a missing one nor a stranger.

    def check_missing(self, manifest: Manifest) -> None:
        if missing := {shard.name for shard in manifest.files} - self._listed_shards():
            raise Damaged(f"{min(missing)} is missing")

    def check_strangers(self, manifest: Manifest) -> None:
        if strangers := self._listed_shards() - {shard.name for shard in manifest.files}:
            raise Damaged(f"{min(strangers)} is not in the manifest")

    def _listed_shards(self) -> set[str]:
        return {name for name in files.list_names(self.path) if name.endswith(SHARD_SUFFIX)}

    def check_shard(self, shard: Shard, on_block: Callable[[], None] = lambda: None) -> None:
        path = self.path / shard.name
        try:
            if (size := path.stat().st_size) != shard.bytes:
                raise Damaged(f"{shard.name} has {size} bytes, not {shard.bytes}")
            if files.hash_file(path, on_block) != shard.xxh3:
                raise Damaged(f"{shard.name} does not match its hash")
        except FileNotFoundError:
            raise Damaged(f"{shard.name} is missing") from None

    def verify(self, on_block: Callable[[], None] = lambda: None) -> Manifest:
        manifest = self.read_manifest()
        self.check_missing(manifest)
        self.check_strangers(manifest)
        for shard in manifest.files:
            self.check_shard(shard, on_block)
        return manifest


def places(folder: RunFolder) -> list[Checkpoint]:
    """Checkpoints and unfinished saves, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, files.list_names(folder.checkpoints)))
    return sorted(Checkpoint(int(m[2]), int(m[1]), folder.checkpoints / m[0]) for m in matches)


def last_attempt(folder: RunFolder) -> int:
    """Also if `attempts/` has been deleted. A lower number would make new checkpoints count as older."""
    of_tokens = (re.search(r"-(\d+)\.arrow$", name) for name in files.list_names(folder.tokens))
    named = [*(each.attempt for each in places(folder)), *(int(each[1]) for each in of_tokens if each)]
    return max([last_number(folder), *named])


def committed(folder: RunFolder) -> list[Checkpoint]:
    return [place for place in places(folder) if place.is_committed()]


def awaiting_export(folder: RunFolder) -> list[Checkpoint]:
    """The last weights of a run without checkpoints, if an attempt died before it had exported them."""
    paths = folder.attempts.glob("*/scratch/weights-*")
    return [Checkpoint(int(path.parts[-3]), int(path.name.rpartition("-")[2]), path) for path in paths]


def latest(folder: RunFolder, known: CheckpointStatus | None = None) -> CheckpointStatus | None:
    """The newest checkpoint that looks complete. It reads no shard, and not the manifest of a `known` one."""

    def check(checkpoint: Checkpoint) -> CheckpointStatus:
        if damage := checkpoint.known_damage():
            raise Damaged(damage)
        if known and known.order == checkpoint.order and checkpoint.is_committed():
            return known
        return checkpoint.status(checkpoint.read_manifest())

    return ordering.first_intact(ordering.candidates(places(folder)), check)


def commit(
    claim: Claim, checkpoint: Checkpoint, manifest: Manifest, last_check: Callable[[], None] = lambda: None
) -> None:
    """The leader calls this once every rank has synced its shard. `last_check` may raise to call it off."""
    for folder in (checkpoint.path, checkpoint.path.parent, claim.folder.path):
        files.sync(folder)
    claim.check()
    last_check()
    files.publish(checkpoint.path / MANIFEST, manifest.seal())
