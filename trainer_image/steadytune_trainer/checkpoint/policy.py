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


def step_intervals(spec: JobSpec, steps_per_epoch: int) -> list[int]:
    """The spec asks for a save at each multiple of these."""
    saving = spec.checkpoint
    by_epochs = (saving.every_epochs or 0) * steps_per_epoch
    return [each for each in (saving.every_steps, saving.keep_every_steps, by_epochs) if each]


class SavePolicy:
    def __init__(
        self, spec: JobSpec, last_cost: SaveTimings | None, now: float, steps_per_epoch: int = 1
    ) -> None:
        self._spec, self._intervals = spec.checkpoint, step_intervals(spec, steps_per_epoch)
        # A save that training stood still for, such as a stop's, says nothing of what others will block.
        self._next = now + self._interval(last_cost and last_cost.model_copy(update={"blocked_seconds": 0}))

    def is_due(self, step: int) -> bool:
        """Whether the spec asks for this very step. All ranks get the same answer."""
        return self._spec.enabled and any(step % interval == 0 for interval in self._intervals)

    def is_time(self, now: float, asked: bool = False) -> bool:
        """Only the leader's answer counts: it alone knows how the last save went."""
        return self._spec.enabled and (asked or now >= self._next)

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
