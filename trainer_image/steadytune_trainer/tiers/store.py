"""The agent's side of the c10d store: a log of all that the ranks of one attempt have set."""

import threading
from collections import defaultdict

from steadytune_trainer.tiers.messages import StoreRequest
from steadytune_trainer.tiers.slots import Absent

WAIT_SECONDS = 1


class Store:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._attempt = 0
        self._log: list[tuple[str, bytes]] = []
        self._counters: dict[str, int] = defaultdict(int)
        self._arrivals: dict[str, threading.Event] = defaultdict(threading.Event)

    def exchange(self, request: StoreRequest) -> list[tuple[str, bytes]]:
        if request.wait:
            with self._lock:
                self._enter(request.attempt)
                arrival = self._arrivals[request.key]
            arrival.wait(WAIT_SECONDS)
        with self._lock:
            self._enter(request.attempt)
            value = request.value
            if request.increment is not None:
                self._counters[request.key] += request.increment
                value = str(self._counters[request.key]).encode()
            if value is not None:
                self._log.append((request.key, value))
                self._arrivals[request.key].set()
            return self._log[request.known :]

    def _enter(self, attempt: int) -> None:
        """Another node's workers may come before this agent has the order for their attempt."""
        if attempt < self._attempt:
            raise Absent(f"Attempt {attempt} is over.")
        if attempt > self._attempt:
            self._attempt = attempt
            for each in (self._log, self._counters, self._arrivals):
                each.clear()
