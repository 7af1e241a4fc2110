"""Keeps one busy or broken job from taking the driver's time from the others."""

import asyncio
import math
import time
from datetime import UTC, datetime


class Allowance:
    """A token bucket that may be overdrawn, as a cost is known only afterwards."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst_seconds = per_second, burst / per_second
        self._paid_off_at = 0.0

    def spend(self, amount: float) -> None:
        self._paid_off_at = max(self._paid_off_at, time.monotonic()) + amount / self._per_second

    async def wait(self) -> None:
        if (overdrawn := self._paid_off_at - self._burst_seconds - time.monotonic()) > 0:
            await asyncio.sleep(overdrawn)


class Wakefulness:
    """Tells since when a driver has been making its passes on time.

    Ctrl-Z, a frozen machine or an outage of the API server may stop it, and its agents then only seem silent.
    """

    LATE_SECONDS = 3

    def __init__(self) -> None:
        self._since, self._due = datetime.now(UTC), math.inf

    def expect_pass_within(self, seconds: float) -> None:
        self._due = time.time() + seconds + self.LATE_SECONDS

    def since(self, now: datetime) -> datetime:
        if now.timestamp() > self._due:
            self._since = now
        return self._since
