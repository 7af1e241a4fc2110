"""When to save. Pure: the clock is an argument."""

from steadytune.spec import JobSpec
from steadytune.status import SaveTimings
from steadytune.units import seconds

RETRY_SECONDS = 5
# The automatic interval is the shortest that keeps within all three of these.
MIN_SECONDS = 10
BLOCKED_SHARE = 0.01
WRITING_SHARE = 0.1
"""Of the time, so that one job does not keep a shared file server busy."""


def automatic_interval(cost: SaveTimings) -> float:
    return max(MIN_SECONDS, cost.blocked_seconds / BLOCKED_SHARE, cost.commit_seconds / WRITING_SHARE)


class SavePolicy:
    def __init__(self, spec: JobSpec, last_cost: SaveTimings | None, now: float) -> None:
        self._spec = spec.checkpoint
        # A save that training stood still for, such as a stop's, says nothing of what others will block.
        self._next = now + self._interval(last_cost and last_cost.model_copy(update={"blocked_seconds": 0}))

    def is_due(self, step: int) -> bool:
        """Whether the spec asks for this very step. All ranks get the same answer."""
        intervals = filter(None, (self._spec.every_steps, self._spec.keep_every_steps))
        return self._spec.enabled and any(step % interval == 0 for interval in intervals)

    def is_time(self, now: float) -> bool:
        """Only the leader's answer counts: it alone knows how the last save went."""
        return self._spec.enabled and now >= self._next

    def saved(self, began: float, cost: SaveTimings) -> None:
        self._next = began + self._interval(cost)

    def failed(self, now: float) -> None:
        self._next = now + RETRY_SECONDS

    def _interval(self, cost: SaveTimings | None) -> float:
        if self._spec.every_steps:
            return float("inf")
        if self._spec.every:
            return seconds(self._spec.every)
        # With nothing measured, the first step is saved. That also tries the volume while little is at stake.
        return automatic_interval(cost) if cost else 0
