"""How long to wait for a hub that fails, and when to give up."""

import math
import os
import random
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from huggingface_hub.utils import parse_ratelimit_headers

from steadytune.errors import BadInput
from steadytune.units import show_duration
from steadytune_trainer.hub import Tell

PATIENCE_VARIABLE = "STEADYTUNE_HUB_RETRY_SECONDS"
DEFAULT_PATIENCE_SECONDS = 300  # The window of the hub's rate limits.
LONGEST_BACKOFF_SECONDS = 30
_TELL_SECONDS = 0.5


class Fault(Exception):
    """The hub failed, and is not asked again. The text says what it did, and is safe to show.

    It is no OSError, for the hub's libraries would take that for a missing file or retry it themselves.
    """

    def __init__(self, text: str, passing: bool) -> None:
        super().__init__(text)
        self.passing = passing
        """False if waiting would not help."""


def configured_patience() -> int:
    text = os.environ.get(PATIENCE_VARIABLE) or str(DEFAULT_PATIENCE_SECONDS)
    if not text.isdecimal():
        raise BadInput(f"{PATIENCE_VARIABLE} is {text!r}. Set it to a whole number of seconds, or unset it.")
    return int(text)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks for, in `Retry-After` or in the hub's own `RateLimit`."""
    limit = parse_ratelimit_headers(headers)
    reset = limit.reset_in_seconds if limit and not limit.remaining else 0
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return max(reset, float(text))
    now = _date(headers.get("Date", "")) or datetime.now(UTC)  # The server's clock, as ours may differ.
    return max(reset, ((_date(text) or now) - now).total_seconds())


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def next_wait(failures: int, elapsed: float, asked: float, patience: float) -> tuple[float, bool]:
    """How long to wait after so many failures in a row, and whether to try again then.

    A hub that asks for more than all our patience still gets that long, or restarts would pester it.
    """
    if elapsed >= patience:
        return 0, False
    if asked > patience:
        return patience - elapsed, False
    backoff = min(2 ** (failures - 1), LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
    return max(asked, min(backoff, patience - elapsed)), True


class Patience:
    """Shared by the requests for one model or data set. Once one of them gives up, all do."""

    def __init__(self, subject: str, seconds: float, tell: Tell) -> None:
        self.subject, self.seconds, self._tell = subject, seconds, tell
        self._fault: Fault | None = None
        self._ended = threading.Event()

    def end(self, fault: Fault) -> Fault:
        self._fault = self._fault or fault
        self._ended.set()
        return self._fault

    def check(self) -> None:
        if self._fault:
            raise self._fault from None

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Meanwhile all requests fail, for a reason that the caller has at hand."""
        fault = self._fault
        self.end(Fault("interrupted", passing=False))
        yield
        self._fault = fault

    def wait(self, seconds: float, problem: str, again: bool) -> None:
        deadline, plan = time.monotonic() + seconds, "Trying again" if again else "Giving up"
        while (left := deadline - time.monotonic()) > 0:
            self._tell(f"Fetching {self.subject}: {problem}. {plan} in {show_duration(math.ceil(left))}.")
            self._ended.wait(min(left, _TELL_SECONDS))
            self.check()
        if again:
            self._tell(f"Fetching {self.subject}.")


class Backoff:
    """One request's failures in a row."""

    def __init__(self, patience: Patience) -> None:
        self._patience, self._failures, self._since = patience, 0, 0.0

    def reset(self) -> None:
        self._failures = 0

    def is_spent(self) -> bool:
        elapsed = time.monotonic() - self._since if self._failures else 0
        return elapsed >= self._patience.seconds

    def after(self, problem: str, asked: float = 0) -> None:
        """Returns when it is time to try again, or raises Fault."""
        patience, now = self._patience, time.monotonic()
        self._failures += 1
        if self._failures == 1:
            self._since = now
        seconds, again = next_wait(self._failures, now - self._since, asked, patience.seconds)
        if asked > patience.seconds:
            problem += f", and asked for a wait of {show_duration(min(asked, 1e7))}"
        patience.wait(seconds, problem, again)
        if not again:
            if patience.seconds:
                problem += f"; gave up after {show_duration(time.monotonic() - self._since)}"
            raise patience.end(Fault(problem, passing=True)) from None
