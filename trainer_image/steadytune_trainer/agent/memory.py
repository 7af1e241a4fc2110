"""The agent's side of the memory tiers. Their work runs on threads, and reports back to the event loop."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path

from steadytune.protocol import RECENT, AgentConfig
from steadytune.spec import CommonSpec
from steadytune.status.snapshots import Flush, Holding, SnapshotId
from steadytune.store.folder import RunFolder
from steadytune_trainer.tiers import handover
from steadytune_trainer.tiers.client import peer_secret
from steadytune_trainer.tiers.commit import OnEvent
from steadytune_trainer.tiers.node import Node
from steadytune_trainer.tiers.server import PeerServer

log = logging.getLogger(__name__)


class MemoryTiers:
    def __init__(
        self,
        config: AgentConfig,
        listener: socket.socket,
        on_event: OnEvent,
        on_change: Callable[[], None],
        background: Callable[[Coroutine[None, None, None]], None],
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self.flush: Flush | None = None
        loop = asyncio.get_running_loop()
        self.node = Node(
            RunFolder(Path(config.run_folder)),
            config.index,
            lambda *news: loop.call_soon_threadsafe(on_event, *news),
        )
        self._on_change, self._background = on_change, background
        self._server = PeerServer(self.node, listener)
        background(self._watch_server())

    @property
    def holdings(self) -> list[Holding]:
        return self.node.inventory().holdings[-RECENT:]

    def trust(self, token: str) -> None:
        self.node.membership.secret = peer_secret(token)

    def begin_attempt(self, attempt: int, index: int, spec: CommonSpec) -> None:
        self.node.membership.index = index
        self.node.membership.run(attempt, spec)
        self.flush = None

    def begin_flush(self, snapshot: SnapshotId) -> None:
        """It is tried until it works, or another flush or an attempt takes its place."""
        if not (self.flush and self.flush.snapshot == snapshot):
            self.flush = Flush(snapshot=snapshot)
            self._background(self._flush(self.flush))

    async def has_silent_peer(self) -> bool:
        membership = self.node.membership
        return len(await asyncio.to_thread(membership.survey)) < len(membership.peers)

    async def secure(self) -> bool:
        """Sees that no step goes with this pod, and returns whether any peer stays."""
        loop = asyncio.get_running_loop()

        def on_failure(flush: Flush) -> None:
            loop.call_soon_threadsafe(self._show_failure, flush)

        return await asyncio.to_thread(handover.secure, self.node, on_failure)

    async def _watch_server(self) -> None:
        """An agent that its peers cannot reach must not look healthy."""
        while self._server.thread.is_alive():  # noqa: ASYNC110 (a thread's end cannot be awaited)
            await asyncio.sleep(1)
        raise RuntimeError("The server of the peer routes has ended.")

    def _show_failure(self, flush: Flush) -> None:
        log.warning(
            "This pod stays until the volume takes step %d, which would be lost with it. To give that up, "
            "run: kubectl exec POD -- sh -c 'kill -INT 1'",
            flush.snapshot.step,
        )
        self.flush = flush
        self._on_change()

    async def _flush(self, flush: Flush) -> None:
        while self.flush is flush and not flush.over:
            await asyncio.to_thread(handover.flush, self.node, flush, self.node.save)
            self._on_change()
            await asyncio.sleep(handover.RETRY_SECONDS)
