"""What the leader's agent and a tracker say to each other."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from steadytune.bounded import Message
from steadytune.records import Record, digest
from steadytune.spec import AnySpec, JobSpec
from steadytune.status.snapshots import SnapshotId
from steadytune.store import attempts, logs
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder


class RunEnding(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


class TrackerOrder(Record):
    """A state, not a change: a tracker that has only the latest can catch up from nothing."""

    spec: AnySpec
    root: Path
    run_folder: Path
    attempt: int
    """The last that has begun to train, from `origin`."""
    origin: SnapshotId | None
    claimed: int
    """The agent's latest attempt, which may not be training yet."""
    ending: RunEnding | None = None

    @property
    def claim(self) -> Claim:
        return Claim(RunFolder(self.run_folder), self.claimed)

    @property
    def default_name(self) -> str:
        """In a cluster it is the job's name, unless `storage.path` gives another."""
        return self.run_folder.resolve().name

    def run_id(self) -> str:
        """From the folder's first claim, so it outlives pods, jobs and moves, and needs no write."""
        claims = (self.claim.folder.attempt(n) / "claim.json" for n in attempts.numbers(self.claim.folder))
        return digest(next(line for each in claims for line in logs.read_log(each, bool).lines))

    def config(self) -> dict[str, Any]:
        """The spec with its defaults, and without the parts that may hold or point to credentials."""
        spec = self.spec
        plain = spec.model_dump(
            mode="json",
            exclude_none=True,
            exclude={
                **dict.fromkeys(("pod_template", "tracking", "suspend"), True),
                "model": {"token_secret"},
                "script": {"args"},
            },
        )
        if not isinstance(spec, JobSpec):
            return plain
        plain["training"]["learningRate"] = spec.peak_learning_rate
        if spec.lora:
            plain["lora"]["alpha"] = spec.lora.alpha_or_default
        return plain


class Answer(Record):
    """A tracker's process sends one for each round, so that silence means a hang."""

    where: Message = ""
    """The run's address or id."""
    problem: Message | None = None
    ended: bool = False
