"""A rank's replicas. Its agent sends them, and the worker only asks and waits."""

import time
from concurrent.futures import Future

from steadytune.status import Trouble
from steadytune_trainer.checkpoint.taker import Taken
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.tiers.client import Peer
from steadytune_trainer.tiers.messages import Send, Sent

# One failure is what any restart of a peer looks like.
FAILURES_TOLERATED = 2


class Replicas:
    def __init__(self, agent: Peer, link: Link) -> None:
        self.seconds = self.ended_at = 0.0
        """How long the last send took, and when it ended."""
        self._agent, self._link, self._failures = agent, link, 0

    def send(self, request: Send, taking: "Future[Taken] | None") -> Sent:
        """Without nodes to send to, the snapshot has made the replicas by itself."""
        taken = taking.result() if taking else Taken(missed=False)
        began = time.monotonic()
        if taken.missed or taken.twins_missed:
            return Sent(error="It was not taken.")
        sent = self._agent.send(request) if request.nodes else Sent()
        self.ended_at = time.monotonic()
        self.seconds = self.ended_at - began
        self._failures = self._failures + 1 if sent.error and not sent.short else 0
        message = (
            f"Rank {request.shard.rank} cannot send its snapshots to another node, so a lost node would cost "
            f"more steps. {sent.error} Check that the pods can reach each other's peer port."
        )
        self._link.set_trouble(
            Trouble.REPLICA_FAILING, message if self._failures > FAILURES_TOLERATED else None
        )
        return sent
