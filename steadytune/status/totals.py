"""A job's running totals. They are part of its status, so that no count depends on a process's memory."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field

from steadytune.records import Record
from steadytune.status.checkpoints import CheckpointStatus

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)
BUCKETS = (*(str(float(bound)) for bound in _SECONDS), "+Inf")
"""Upper bounds, as Prometheus spells them. Stored statuses use these names, so none may be removed."""

Count = Annotated[int, Field(ge=0, le=2**53)]


def _only_known(buckets: dict[str, int]) -> dict[str, int]:
    """A pod's report must not be able to swell the status."""
    return {bound: buckets[bound] for bound in BUCKETS if bound in buckets}


class Durations(Record):
    """A histogram."""

    seconds: float = 0
    """Their sum."""
    buckets: Annotated[dict[str, Count], AfterValidator(_only_known)] = {}
    """How many took up to so many seconds, and more than the next lower bound."""

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def add(self, seconds: float) -> None:
        bound = BUCKETS[bisect_left(_SECONDS, seconds)]
        self.buckets[bound] = self.buckets.get(bound, 0) + 1
        self.seconds += seconds


class SaveTotals(Record):
    """The job's saves. Each attempt's leader is given these, counts on, and reports the whole."""

    blocked: Durations = Field(default_factory=Durations)
    write: Durations = Field(default_factory=Durations)
    commit: Durations = Field(default_factory=Durations)
    bytes: Count = 0
    """Of all checkpoints, kept or not."""
    failed: Count = 0
    """Saves and exports that failed."""
    until: AwareDatetime | None = None
    """Whatever happened up to then is counted, or was another job's."""

    @property
    def count(self) -> int:
        return self.commit.count + self.failed

    def add_commit(self, checkpoint: CheckpointStatus) -> None:
        self.blocked.add(checkpoint.timings.blocked_seconds)
        self.write.add(checkpoint.timings.write_seconds)
        self.commit.add(checkpoint.timings.commit_seconds)
        self.bytes += checkpoint.bytes
        self._advance(checkpoint.time)

    def add_failure(self, unix_time: float) -> None:
        self.failed += 1
        self._advance(datetime.fromtimestamp(unix_time, UTC))

    def catch_up(self, commits: Iterable[CheckpointStatus], failure_times: Iterable[float]) -> None:
        """Adds those that are not counted yet."""
        known = self.until or datetime.fromtimestamp(0, UTC)
        for checkpoint in {each.order: each for each in commits if each.time > known}.values():
            self.add_commit(checkpoint)
        for time in failure_times:
            if datetime.fromtimestamp(time, UTC) > known:
                self.add_failure(time)

    def _advance(self, time: datetime) -> None:
        self.until = max(self.until or time, time)


class Totals(Record):
    """Counts since the job was created, from which the operator serves its metrics."""

    saves: SaveTotals = Field(default_factory=SaveTotals)
    recovery: Durations = Field(default_factory=Durations)
    failures: dict[str, int] = {}
    """By kind."""
    restarts: dict[str, int] = {}
    """By cause."""
    restores: dict[str, int] = {}
    """By the source of the state: memory, peer or volume."""
    lost_worker_seconds: dict[str, float] = {}
    """By cause."""
    cause: str | None = None
    """Why the last attempt that ended did so. After a success it is Edited, as only an edit can follow."""
