"""A driver's line to one agent: it follows the agent's reports, and delivers orders."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime

import aiohttp
from yarl import URL

from steadytune.protocol import Order, Report

log = logging.getLogger(__name__)

# An agent runs the user's image, so its answers are not trusted to be small.
MAX_REPORT_BYTES = 1 << 20
ANSWER_SECONDS = 5
_SILENCE = (aiohttp.ClientError, TimeoutError, ValueError)


class AgentClient:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: tuple[str, int],
        token: str,
        pace_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        """Mere progress arrives every `pace_seconds`; anything that needs a decision arrives at once."""
        self.report: Report | None = None
        self.silent_since: datetime | None = datetime.now(UTC)
        self._session = session
        self._url = URL.build(scheme="http", host=address[0], port=address[1])
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._pace_seconds = pace_seconds
        self._on_change = on_change
        self._following = asyncio.create_task(self._follow())
        self._sending: asyncio.Task[None] | None = None

    def send(self, order: Order) -> None:
        """Does not wait or retry: the policy repeats an order until a report shows that it was taken."""
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send(order))

    def close(self) -> None:
        self._following.cancel()
        if self._sending:
            self._sending.cancel()

    async def _send(self, order: Order) -> None:
        try:
            await self._ask("POST", self._url / "order", ANSWER_SECONDS, order.model_dump_json())
        except _SILENCE as error:
            log.info("The order to %s was not delivered: %r", self._url, error)
            return
        asyncio.get_running_loop().call_soon(self._on_change)

    async def _follow(self) -> None:
        delay = 0.0
        while True:
            asked = datetime.now(UTC)
            seen = -1 if self.silent_since or self.report is None else self.report.version
            url = self._url / "report" % {"after": seen, "wait": str(self._pace_seconds)}
            try:
                await self._ask("GET", url, self._pace_seconds + ANSWER_SECONDS)
                self.silent_since, delay = None, 0.01
            except _SILENCE:
                self.silent_since = self.silent_since or asked
                delay = min(2 * delay + 0.02, self._pace_seconds / 2)
            self._on_change()
            await asyncio.sleep(delay)

    async def _ask(self, method: str, url: URL, timeout_seconds: float, body: str | None = None) -> None:
        async with self._session.request(
            method,
            url,
            data=body,
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            allow_redirects=False,
            auto_decompress=False,
            raise_for_status=True,
        ) as response:
            if not 0 < (response.content_length or 0) <= MAX_REPORT_BYTES:
                raise ValueError("the report is too large")
            report = Report.model_validate_json(await response.read())
        if self.report is None or report.version >= self.report.version:
            self.report = report
