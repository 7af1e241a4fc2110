"""What a worker needs to know of `events.jsonl`. The leader's agent reads that file, and tells it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from steadytune.protocol import RECENT
from steadytune.records import Record
from steadytune.status import CheckpointStatus
from steadytune.store.logs import Line


class History(Record):
    last_commit: CheckpointStatus | None = None
    first_start: float | None = None
    failures: list[float] = []
    """When the most recent ones happened."""

    @classmethod
    def of(cls, events: Iterable[Line]) -> Self:
        history = cls()
        for line in events:
            history.add(line)
        return history

    def add(self, line: Line) -> None:
        if line["type"] == "start" and self.first_start is None:
            self.first_start = line["time"]
        elif line["type"] == "failure":
            self.failures = [*self.failures, line["time"]][-RECENT:]
        self.last_commit = commit_in(line) or self.last_commit


def commit_in(line: Line) -> CheckpointStatus | None:
    if line["type"] == "commit":
        with suppress(ValueError):  # A damaged line must not keep the job from resuming.
            return CheckpointStatus.model_validate(line["details"])
    return None
