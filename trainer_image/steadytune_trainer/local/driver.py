"""Runs a job on this machine by the same policy as the operator."""

import asyncio
import os
import secrets
import signal
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

from steadytune.api import CALLER_VARIABLE
from steadytune.pacing import Wakefulness
from steadytune.protocol import AgentConfig, token_hash
from steadytune.recovery import Decision, Job, PodState, decide
from steadytune.status.job import JobStatus, Phase
from steadytune.store.folder import RunFolder
from steadytune_trainer.local.display import Display
from steadytune_trainer.local.nodes import PACE_SECONDS, LocalNode

_AT_REST = (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED)


class LocalDriver:
    def __init__(self, job: Job, root: Path, folder: RunFolder, display: Display) -> None:
        self.status = JobStatus()
        self.stopped_by: int | None = None
        """The signal that stopped the run."""
        self._job, self._root, self._folder, self._display = job, root, folder, display
        self._token = secrets.token_hex()
        self._nodes: dict[str, LocalNode] = {}
        self._wake = asyncio.Event()
        self._abandoned = False
        self._caller = os.environ.get(CALLER_VARIABLE)

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Honour nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        wakefulness = Wakefulness()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            try:
                while not self._abandoned and self._reconcile(session, wakefulness):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._wake.wait(), PACE_SECONDS)
                    self._wake.clear()
            finally:
                for node in self._nodes.values():
                    node.kill()

    def _reconcile(self, session: aiohttp.ClientSession, wakefulness: Wakefulness) -> bool:
        """Returns whether there is more to do."""
        if self._caller not in (None, str(os.getppid())):  # Nobody would see or stop the job any more.
            self._on_signal(signal.SIGHUP)
            self._caller = None
        pods, now = [node.observe() for node in self._nodes.values()], datetime.now(UTC)
        decision = decide(self._job, self.status, pods, now, wakefulness.since(now))
        leader = self._nodes.get(self.status.pods[0]) if self.status.pods else None
        self._display.show(decision, leader.client.report if leader else None)
        self.status = decision.status
        self._carry_out(decision, session)
        for pod in pods:
            if pod.state is PodState.EXITED and pod.name not in self.status.pods:
                del self._nodes[pod.name]
        return self.status.phase not in _AT_REST or bool(self._nodes)

    def _carry_out(self, decision: Decision, session: aiohttp.ClientSession) -> None:
        job = self._job
        for name, order in decision.orders.items():
            self._nodes[name].client.send(order)
        for name in decision.delete:
            self._nodes[name].terminate(job.spec.recovery.grace_seconds)
        for name in decision.create:
            config = AgentConfig(
                job_uid=job.uid,
                token_hash=token_hash(self._token),
                index=decision.indices[name],
                workers=job.spec.workers_per_node,
                root=str(self._root.absolute()),
                run_folder=str(self._folder.path.absolute()),
                script=job.script,
            )
            self._nodes[name] = LocalNode(
                name, job.pod_hash, config, self._token, session, self._wake.set, self._display.say
            )

    def _on_signal(self, number: int) -> None:
        if self.stopped_by is None:
            self.stopped_by = number
            spec = self._job.spec.model_copy(update={"suspend": True})
            self._job = replace(self._job, spec=spec, how_to_discard="press Ctrl-C again")
            self._display.say("Saving before the stop. Press Ctrl-C again to stop without saving.")
        elif number == signal.SIGINT:
            self._abandoned = True
        self._wake.set()
