"""The agent's side of the memory tiers. Their work runs on threads, and reports back to the event loop."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path

from steadytune.protocol import RECENT, AgentConfig
from steadytune.spec import JobSpec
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
        self._node = Node(
            RunFolder(Path(config.run_folder)),
            config.index,
            lambda *news: loop.call_soon_threadsafe(on_event, *news),
        )
        self._on_change, self._background, self._securing = on_change, background, False
        self._server = PeerServer(self._node, listener)
        background(self._watch_server())

    @property
    def secret(self) -> str:
        return self._node.membership.secret

    @property
    def holdings(self) -> list[Holding]:
        return self._node.inventory().holdings[-RECENT:]

    def trust(self, token: str) -> None:
        self._node.membership.secret = peer_secret(token)

    def begin_attempt(self, attempt: int, index: int, spec: JobSpec) -> None:
        self._node.membership.index = index
        self._node.membership.run(attempt, spec)
        self.flush = None

    def end_attempt(self) -> None:
        self._node.end_attempt()

    def begin_flush(self, snapshot: SnapshotId) -> None:
        """It is tried until it works, or another flush or an attempt takes its place."""
        if not (self.flush and self.flush.snapshot == snapshot):
            self.flush = Flush(snapshot=snapshot)
            self._background(self._flush(self.flush))

    def announce_leaving(self) -> None:
        self._node.membership.leaving = True

    async def has_silent_peer(self) -> bool:
        membership = self._node.membership
        return len(await asyncio.to_thread(membership.survey)) < len(membership.peers)

    def secure(self, then: Callable[[bool], None]) -> None:
        """`then` is told whether any peer stays."""
        loop = asyncio.get_running_loop()

        def on_failure(flush: Flush) -> None:
            loop.call_soon_threadsafe(self._show_failure, flush)

        async def run() -> None:
            then(await asyncio.to_thread(handover.secure, self._node, on_failure))

        if not self._securing:
            self._securing = True
            self._background(run())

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
            await asyncio.to_thread(handover.flush, self._node, flush, self._node.save)
            self._on_change()
            await asyncio.sleep(handover.RETRY_SECONDS)
