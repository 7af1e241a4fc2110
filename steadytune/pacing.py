"""A driver's time: no job takes it from the others, and no agent is blamed for a pause of the driver's."""

import asyncio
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
    """Tells since when this process has run without a pause.

    Ctrl-Z or a frozen machine may stop a driver, and its agents then only seem to have been silent.
    """

    TICK_SECONDS, PAUSE_SECONDS = 0.5, 3

    def __init__(self) -> None:
        self._since = self._seen = datetime.now(UTC)
        self._ticking = asyncio.create_task(self._tick())

    def since(self, now: datetime) -> datetime:
        if (now - self._seen).total_seconds() > self.PAUSE_SECONDS:
            self._since = now
        self._seen = now
        return self._since

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.TICK_SECONDS)
            self.since(datetime.now(UTC))
