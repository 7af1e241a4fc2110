"""What an agent's tiers know of the job: its current attempt, its peers, and its right to the run folder."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from steadytune.spec import CommonSpec
from steadytune.status.snapshots import SnapshotId
from steadytune.store.attempts import Claim, Superseded
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.units import seconds
from steadytune_trainer.tiers.client import Peer, Unreachable
from steadytune_trainer.tiers.messages import Address, Inventory

# The leader's agent may claim the folder this long before another agent has the same order.
ORDER_SECONDS = 5
# A node that leaves has only seconds, so it cannot wait for a dead one.
SURVEY_SECONDS = 3
# A start makes many small requests, each of which would queue behind a write. So long, writes wait for it.
RIGHT_OF_WAY_SECONDS = 30


@dataclass
class Membership:
    folder: RunFolder
    index: int
    secret: str = ""
    attempt: int = 0
    """The last that this agent was ordered to run."""
    running: bool = False
    """Whether its workers may still take a snapshot."""
    leaving: bool = False
    _starting_since: float | None = None
    peers: list[Address] = field(default_factory=list)
    """By node index, this one included."""
    _spec: CommonSpec | None = None
    _ordered: threading.Condition = field(default_factory=threading.Condition)

    def run(self, attempt: int, spec: CommonSpec) -> None:
        with self._ordered:
            self.attempt, self._spec, self.running = attempt, spec, True
            self._starting_since = time.monotonic()
            self._ordered.notify_all()

    def begin(self, peers: list[Address]) -> None:
        self.peers, self._starting_since = peers, None

    @property
    def is_starting(self) -> bool:
        since = self._starting_since
        return self.running and since is not None and time.monotonic() - since < RIGHT_OF_WAY_SECONDS

    @property
    def spec(self) -> CommonSpec:
        assert self._spec
        return self._spec

    @property
    def claim(self) -> Claim:
        return _JobsClaim(self.folder, self.attempt, self)

    def await_other_attempt(self, number: int) -> bool:
        with self._ordered:
            return self._ordered.wait_for(lambda: self.attempt != number, ORDER_SECONDS)

    def place_of(self, snapshot: SnapshotId) -> Checkpoint:
        export_only = not self.spec.checkpoint.enabled and snapshot.attempt == self.attempt
        return (Checkpoint.for_export if export_only else Checkpoint.of)(self.folder, *snapshot.order)

    def peer(self, address: Address) -> Peer:
        patience = max(seconds(self.spec.recovery.node_lost_timeout), 2 * SURVEY_SECONDS)
        return Peer(address, self.secret, patience)

    def survey(self) -> dict[Address, Inventory]:
        """Of the peers that answer, by node index."""

        def ask(address: Address) -> Inventory | None:
            try:
                return Peer(address, self.secret, SURVEY_SECONDS).inventory()
            except Unreachable:
                return None

        with ThreadPoolExecutor(max(1, len(peers := self.peers))) as threads:
            return {peer: found for peer, found in zip(peers, threads.map(ask, peers), strict=True) if found}


@dataclass(frozen=True)
class _JobsClaim(Claim):
    """It passes to each attempt that this agent takes part in, so a write that spans them can commit.

    An agent that was cut off gets no more orders, and is fenced like any straggler.
    """

    membership: Membership

    def check(self) -> None:
        while True:
            number = self.membership.attempt
            try:
                return Claim(self.folder, number).check()
            except Superseded:
                if not self.membership.await_other_attempt(number):
                    raise
