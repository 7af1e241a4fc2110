"""Where a run's time went, worked out from the times in its logs.

The status has the same parts, but only for one job, and it is not in the folder.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from steadytune.events import EventType
from steadytune.status.job import FailureKind, TimeSplit
from steadytune_trainer.report.history import LoggedAttempt


@dataclass
class Period:
    part: str
    """Short waits for saves, and evaluations, are within the span of their steps."""
    since: float
    until: float
    elapsed: float
    """At its start. Pauses are left out, or one of a week would leave nothing else to see."""


class Timeline:
    def __init__(self, attempts: list[LoggedAttempt]) -> None:
        self.spans: list[Period] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._now = attempts[0].began if attempts else 0
        self._limit = math.inf
        self._highest_step = 0
        waiting = "starting"
        for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
            # A leader that was cut off may have gone on logging after its successor began.
            self._limit = following.began if following else math.inf
            self._go_through(attempt, waiting)
            waiting = "recovering" if following and is_recovery(attempt, following) else "starting"
            if following:
                self._advance(following.began, "recovering" if waiting == "recovering" else "paused")
        self.split = TimeSplit.model_validate({f"{part}_seconds": n for part, n in self._seconds.items()})
        self.length = self.elapsed(self._now)

    def elapsed(self, time: float) -> float:
        if not self.spans:
            return 0
        span = self.spans[max(0, bisect_right(self.spans, time, key=lambda each: each.since) - 1)]
        if span.part == "paused":
            return span.elapsed
        return span.elapsed + max(0, min(time, span.until) - span.since)

    def _go_through(self, attempt: LoggedAttempt, waiting: str) -> None:
        start, end = attempt.last(EventType.START), attempt.last(EventType.STOP, EventType.FINISH)
        if start or attempt.steps:
            self._advance(start.time if start else attempt.began, waiting)
            self._take_steps(attempt)
            waiting = "recovering" if attempt.failure else "training"
        if end and start and start.details.total_steps is None and not attempt.steps:
            self._advance(end.time, "training")  # A script that reports no steps.
        elif end:
            if commit := attempt.last(EventType.COMMIT):
                self._advance(commit.time, "blocked")
            self._advance(end.time, "exporting" if end.type == EventType.FINISH else "blocked")
        self._advance(attempt.last_sign, "paused" if end else waiting)

    def _take_steps(self, attempt: LoggedAttempt) -> None:
        """A step's line follows the wait for the save before it, and its own evaluation."""
        waits = {
            each.details.step: each.details.timings.blocked_seconds for each in attempt.all(EventType.COMMIT)
        }
        usual = median(
            [b.time - a.time for a, b in pairwise(attempt.steps) if b.eval_loss is None] or [math.inf]
        )
        for step in attempt.steps:
            part = "redone" if step.step <= self._highest_step else "training"
            took = self._advance(step.time, part)
            blocked = min(took, max(0, waits.get(step.step - 1, 0)))
            evaluating = 0 if step.eval_loss is None else max(0, took - blocked - max(0, usual))
            self._seconds[part] -= blocked + evaluating
            self._seconds["blocked"] += blocked
            self._seconds["evaluating"] += evaluating
            if step.time <= self._limit:
                self._highest_step = max(self._highest_step, step.step)

    def _advance(self, until: float, part: str) -> float:
        """Charges the time up to `until`, and returns it. Nodes' clocks differ, so it never goes back."""
        since, self._now = self._now, max(self._now, min(until, self._limit))
        if self.spans and self.spans[-1].part == part:
            self.spans[-1].until = self._now
        elif self._now > since:
            self.spans.append(Period(part, since, self._now, self.elapsed(since)))
        self._seconds[part] += self._now - since
        return self._now - since


def is_recovery(attempt: LoggedAttempt, following: LoggedAttempt) -> bool:
    """Whether the job went on by itself after a failure, and did not wait for a person."""
    if attempt.failure:
        return attempt.job == following.job and attempt.failure.details.kind != FailureKind.BAD_INPUT
    return attempt.job == following.job and not attempt.last(EventType.STOP, EventType.FINISH)
