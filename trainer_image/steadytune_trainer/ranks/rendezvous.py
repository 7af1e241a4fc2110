"""The c10d store through which the ranks find each other.

torch's TCPStore lets anyone read and write. This one is kept by the leader's agent, behind the job's secret.
"""

import threading
import time
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.tiers.client import Peer, Unreachable
from steadytune_trainer.tiers.messages import Address, StoreRequest

RETRY_SECONDS = 0.02


class AgentStore(dist.Store):
    """Each answer brings all that is new, so a rank needs few requests to learn of thousands of others.

    It has no timeouts, as the agents name a hang.
    """

    def __init__(self, leader: Peer, attempt: int) -> None:
        super().__init__()
        self._leader, self._attempt = leader, attempt
        self._values: dict[str, bytes] = {}
        self._known = 0
        self._lock = threading.Lock()

    @classmethod
    def connect(cls, assignment: Assignment) -> Self:
        """Waits for the leader's agent, which knows the secret only once it has had an order."""
        address = Address(host=assignment.launch.leader_address, port=assignment.launch.store_port)
        store = cls(Peer(address, assignment.peer_secret, None), assignment.attempt)
        while True:
            try:
                store._exchange(StoreRequest())
            except Unreachable:
                time.sleep(RETRY_SECONDS)
            else:
                return store

    def set(self, key: str, value: str | bytes) -> None:
        self._exchange(StoreRequest(key=key, value=value.encode() if isinstance(value, str) else value))

    def add(self, key: str, value: int) -> int:
        self._exchange(StoreRequest(key=key, increment=value))
        return int(self._values[key])

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            while key not in self._values:
                self._exchange(StoreRequest(key=key, wait=True))

    def check(self, keys: list[str]) -> bool:
        self._exchange(StoreRequest())
        return all(key in self._values for key in keys)

    def clone(self) -> Self:
        return self

    def _exchange(self, request: StoreRequest) -> None:
        with self._lock:
            request.attempt, request.known = self._attempt, self._known
            entries = self._leader.store(request)
            self._values.update(entries)
            self._known += len(entries)
