"""A driver's line to one agent: it follows the agent's reports, and delivers orders."""

import asyncio
import errno
import logging
from collections.abc import Callable
from datetime import UTC, datetime

import aiohttp
from yarl import URL

from steadytune.pacing import Allowance, Wakefulness
from steadytune.protocol import Order, Report

log = logging.getLogger(__name__)

# An agent runs the user's image, so its answers are not trusted to be small or few.
MAX_REPORT_BYTES = 1 << 20
ANSWERS_PER_SECOND = 20
# So many bytes count as one more answer.
ANSWER_BYTES = 1 << 14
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
        """Mere progress arrives every `pace_seconds`, unannounced; what needs a decision, at once."""
        self.report: Report | None = None
        self.silent_since: datetime | None = datetime.now(UTC)
        self.back_since: datetime | None = None
        self.refused = False
        """In this silence, its host has said that nothing listens there any more."""
        self.patience_seconds: float = ANSWER_SECONDS
        """How late an answer may be before that is a silence."""
        self._session = session
        self._url = URL.build(scheme="http", host=address[0], port=address[1])
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._pace_seconds = pace_seconds
        self._on_change = on_change
        self._answers = Allowance(ANSWERS_PER_SECOND, burst=5 * ANSWERS_PER_SECOND)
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
        await self._answers.wait()
        try:
            await self._ask("POST", self._url / "order", ANSWER_SECONDS, order.model_dump_json())
        except _SILENCE as error:
            # Not the error itself: aiohttp's hold the request's headers, and pydantic's the agent's words.
            why = error.status if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
            log.info("The order to %s was not delivered (%s).", self._url, why)
            return
        asyncio.get_running_loop().call_soon(self._on_change)

    async def _follow(self) -> None:
        delay = 0.0
        while True:
            await self._answers.wait()
            asked, seen, was_heard = datetime.now(UTC), self._version, self.report is not None
            was_refused = self.refused
            url = self._url / "report" % {"after": seen, "wait": str(self._pace_seconds)}
            timeout = self._pace_seconds + self.patience_seconds
            try:
                await self._ask("GET", url, timeout)
                if was_heard and self.silent_since:
                    self.back_since = datetime.now(UTC)
                self.silent_since, self.refused, delay = None, False, 0.01
            except _SILENCE as error:
                if (datetime.now(UTC) - asked).total_seconds() > timeout + Wakefulness.PAUSE_SECONDS:
                    continue  # It was we who stood still.
                self.refused |= was_heard and getattr(error, "errno", None) == errno.ECONNREFUSED
                self.silent_since = self.silent_since or asked
                delay = min(2 * delay + 0.02, self._pace_seconds / 2)
            if (self._version, self.refused) != (seen, was_refused):
                self._on_change()
            await asyncio.sleep(delay)

    @property
    def _version(self) -> int:
        return -1 if self.silent_since or self.report is None else self.report.version

    async def _ask(self, method: str, url: URL, timeout_seconds: float, body: str | None = None) -> None:
        self._answers.spend(1)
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
            if not 0 < (size := response.content_length or 0) <= MAX_REPORT_BYTES:
                raise ValueError("the report is too large")
            self._answers.spend(size / ANSWER_BYTES)
            report = Report.model_validate_json(await response.read())
        for note in report.notes:  # No driver reads these, and only they are of unbounded size.
            note.details = {}
        if self.report is None or report.version >= self.report.version:
            self.report = report
