"""Splits an attempt's time into training, redoing, being blocked, evaluating and exporting."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from steadytune.status.job import TimeSplit


class Clock:
    def __init__(self) -> None:
        self.split = TimeSplit()
        self._part: str | None = None
        self._since = time.monotonic()

    def settle(self) -> None:
        """Call it at each sign of progress: only time that ends in progress is charged."""
        self.charge(self._part)

    def charge(self, part: str | None) -> None:
        """From now on, time goes to this part of the split."""
        now = time.monotonic()
        if self._part:
            field = f"{self._part}_seconds"
            setattr(self.split, field, getattr(self.split, field) + now - self._since)
        self._part, self._since = part, now

    @contextmanager
    def charging(self, part: str) -> Iterator[None]:
        before = self._part
        self.charge(part)
        yield
        self.charge(before)
