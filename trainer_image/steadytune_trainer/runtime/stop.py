"""A request to stop. It ends the worker at once, unless that would lose steps."""

import os
import threading
from collections.abc import Callable


class Stop:
    def __init__(self, announce: Callable[[], None]) -> None:
        self.requested = False
        self._announce, self._work_at_stake, self._lock = announce, False, threading.RLock()

    def request(self) -> None:
        """Safe in a signal handler."""
        self.requested = True

    def set_work_at_stake(self, at_stake: bool) -> None:
        """While it is, a stop waits for the training loop's save."""
        with self._lock:
            self.exit_if_free()
            self._work_at_stake = at_stake

    def exit_if_free(self) -> None:
        with self._lock:
            if self.requested and not self._work_at_stake:
                self._announce()
                os._exit(0)
