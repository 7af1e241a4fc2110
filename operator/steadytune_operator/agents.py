"""The lines to one job's agents."""

from collections.abc import Callable, Collection
from dataclasses import replace

import aiohttp

from steadytune.client import ANSWER_SECONDS, AgentClient
from steadytune.protocol import AGENT_PORT, Order
from steadytune.recovery import Pod, PodState

PACE_SECONDS = 2


class AgentClients:
    def __init__(self, session: aiohttp.ClientSession, token: str, on_change: Callable[[], None]) -> None:
        self._session, self._token, self._on_change = session, token, on_change
        self._lines: dict[str, tuple[Pod, AgentClient]] = {}

    def attach(self, pods: list[Pod], members: Collection[str], lost_after_seconds: float) -> list[Pod]:
        """The pods with their reports. A member that is gone is still listed, for its last words."""
        seen = {pod.name: pod for pod in pods}
        for name, (last, client) in list(self._lines.items()):
            if name not in seen and name in members:
                seen[name] = replace(last, state=PodState.GONE, holds_quota=False)
            if name not in seen:
                del self._lines[name]
            if name not in seen or seen[name].dead:  # Its address may be another pod's by now.
                client.close()
        for pod in pods:
            if pod.address and not pod.dead and pod.name not in self._lines:
                address = pod.address, AGENT_PORT
                client = AgentClient(self._session, address, self._token, PACE_SECONDS, self._on_change)
                self._lines[pod.name] = pod, client
        patience = min(ANSWER_SECONDS, max(PACE_SECONDS, lost_after_seconds - PACE_SECONDS))
        for _, client in self._lines.values():  # Or a silence would be noticed only after it is overdue.
            client.patience_seconds = patience
        return [self._with_report(pod) for pod in seen.values()]

    def _with_report(self, pod: Pod) -> Pod:
        if pod.name not in self._lines:
            return pod
        client = self._lines[pod.name][1]
        silent_since = None if pod.dead else client.silent_since
        return replace(
            pod,
            report=client.report,
            silent_since=silent_since,
            back_since=client.back_since,
            refused=client.refused,
        )

    def send(self, name: str, order: Order) -> None:
        self._lines[name][1].send(order)

    def close(self) -> None:
        for _, client in self._lines.values():
            client.close()
