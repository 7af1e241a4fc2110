"""Keeps one busy or broken job from taking the driver's time from the others."""

import asyncio
import time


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
