"""When to save, to take a snapshot and to send a replica. Pure: the clock is an argument."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from steadytune.spec import CommonSpec
from steadytune.status.checkpoints import SaveTimings
from steadytune.units import seconds
from steadytune_trainer.runtime.history import History
from steadytune_trainer.tiers.handover import RETRY_SECONDS

# While nothing fails, the automatic interval is the shortest that keeps within all three of these.
MIN_SECONDS = 10
BLOCKED_SHARE = 0.01
WRITING_SHARE = 0.1
"""Of the time, so that one job does not keep a shared file server busy."""
# Failures shorten it, but not past these two.
MIN_SECONDS_WHILE_FAILING = 1
WRITING_SHARE_WHILE_FAILING = 0.5
BACKGROUND_COST = 0.1
"""What a second of writing counts as, in seconds of training."""
FAILURES_RECALLED = 5


@dataclass(frozen=True)
class Failures:
    """So many of them in so long a time, up to now."""

    count: int
    seconds: float

    @classmethod
    def of(cls, history: History, now: float) -> Self | None:
        """The last few since the run first trained. Only those count that needed the volume."""
        began = math.inf if history.first_start is None else history.first_start
        times = [began, *(time for time in history.failures if time > began)]
        since, *recent = times[-FAILURES_RECALLED - 1 :]
        return cls(len(recent), max(0, now - since)) if recent else None


def automatic_interval(cost: SaveTimings, seconds_between_failures: float | None = None) -> float:
    calm = max(MIN_SECONDS, cost.blocked_seconds / BLOCKED_SHARE, cost.commit_seconds / WRITING_SHARE)
    if seconds_between_failures is None:
        return calm
    # Young's formula: at this interval, saving and redoing cost the least together.
    best = math.sqrt(
        2 * (cost.blocked_seconds + BACKGROUND_COST * cost.commit_seconds) * seconds_between_failures
    )
    return min(calm, max(best, MIN_SECONDS_WHILE_FAILING, cost.commit_seconds / WRITING_SHARE_WHILE_FAILING))


def step_intervals(spec: CommonSpec, steps_per_epoch: int) -> list[int]:
    """The spec asks for a save at each multiple of these."""
    saving = spec.checkpoint
    by_epochs = (saving.every_epochs or 0) * steps_per_epoch
    return [each for each in (saving.every_steps, saving.keep_every_steps, by_epochs) if each]


class SavePolicy:
    def __init__(
        self,
        spec: CommonSpec,
        last_cost: SaveTimings | None,
        now: float,
        steps_per_epoch: int = 1,
        failures: Failures | None = None,
        seconds_since_save: float = 0,
    ) -> None:
        """A restart from memory must not put off the next save, so it tells `seconds_since_save`."""
        self._spec, self._intervals = spec.checkpoint, step_intervals(spec, steps_per_epoch)
        self._failures, self._began = failures, now
        # A save that training stood still for, such as a stop's, says nothing of what others will block.
        cost = last_cost and last_cost.model_copy(update={"blocked_seconds": 0})
        self._next = now - seconds_since_save + self._interval(cost, now)

    def is_due(self, step: int) -> bool:
        """Whether the spec asks for this very step. All ranks get the same answer."""
        return self._spec.enabled and any(step % interval == 0 for interval in self._intervals)

    def is_time(self, now: float, asked: bool = False) -> bool:
        """Only the leader's answer counts: it alone knows how the last save went."""
        return self._spec.enabled and (asked or now >= self._next)

    @property
    def is_automatic(self) -> bool:
        return not (self._spec.every_steps or self._spec.every)

    def saved(self, began: float, cost: SaveTimings) -> None:
        self._next = began + self._interval(cost, began)

    def failed(self, now: float) -> None:
        self._next = now + RETRY_SECONDS

    def _interval(self, cost: SaveTimings | None, now: float) -> float:
        if self._spec.every_steps:
            return float("inf")
        if self._spec.every:
            return seconds(self._spec.every)
        if cost is None:  # The first step is saved. That also tries the volume while little is at stake.
            return 0
        seen = self._failures
        return automatic_interval(cost, (seen.seconds + now - self._began) / seen.count if seen else None)


class SnapshotPolicy:
    def __init__(self, spec: CommonSpec, first_step: int, shares_cores: bool) -> None:
        """`shares_cores` says that training has no core to spare, so a snapshot's CPU time is lost time."""
        self._every_steps, self._shares_cores = spec.checkpoint.memory.every_steps, shares_cores
        self._step, self._began = first_step, -math.inf
        self._taking_seconds = self._sending_seconds = 0.0

    def is_due(self, step: int) -> bool:
        """Whether the spec asks for one, now or earlier. All ranks get the same answer."""
        return bool(self._every_steps and step // self._every_steps > self._step // self._every_steps)

    def is_time(self, now: float) -> bool:
        """Only the leader's answer counts."""
        return not self._every_steps and self.can_afford(now)

    def can_afford(self, now: float) -> bool:
        """A save begins with a snapshot and its replica, so an automatic one waits until that is cheap."""
        interval = (self._taking_seconds + self._sending_seconds) / BLOCKED_SHARE
        return bool(self._every_steps) or now >= self._began + interval

    def began(self, step: int, now: float) -> None:
        self._step, self._began = step, now

    def taken(self, blocked_seconds: float, cpu_seconds: float) -> None:
        self._taking_seconds = max(blocked_seconds, cpu_seconds * self._shares_cores)

    def sent(self, cpu_seconds: float) -> None:
        self._sending_seconds = cpu_seconds * self._shares_cores


class ReplicaPolicy:
    """When to send a replica, where it shares a link with the collectives and costs no core.

    Its price is what the steps beside it took beyond the usual time for their work.
    """

    def __init__(self) -> None:
        self._usual: float | None = None
        """Seconds for a unit of work, while nothing is being sent."""
        self._began, self._excess_seconds = -math.inf, 0.0
        self._cost_seconds: float | None = None

    def is_time(self, now: float) -> bool:
        """Only the leader's answer counts. After the first send, it waits for a step to compare with."""
        if self._usual is None:
            return self._began == -math.inf
        return now >= self._began + max(0, self._cost_seconds or 0) / BLOCKED_SHARE

    def began(self, now: float) -> None:
        self._began, self._excess_seconds = now, 0

    def step(self, seconds: float, work: float, *, sending: bool) -> None:
        if work and not sending:
            self._usual = _smoothed(self._usual, seconds / work)
        elif self._usual:
            self._excess_seconds += seconds - self._usual * work

    def ended(self) -> None:
        self._cost_seconds = _smoothed(self._cost_seconds, self._excess_seconds)


def _smoothed(mean: float | None, value: float) -> float:
    return value if mean is None else mean + (value - mean) / 4


class Policies(NamedTuple):
    saves: SavePolicy
    snapshots: SnapshotPolicy
    replicas: ReplicaPolicy
