"""The HTTP client under the hub's libraries. It retries what may pass, and says so.

The libraries retry only some requests, and sleep without a word. With this client they never see a passing
fault, so their own retries stay idle. Their `http_backoff` cannot take its place: it counts tries and not
time, and its waits can be neither shown nor interrupted.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import constants, get_session, get_token, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from steadytune.errors import BadInput
from steadytune.text import printable, shorten
from steadytune_trainer.hub.errors import Unavailable
from steadytune_trainer.hub.retries import PATIENCE_VARIABLE, Backoff, Fault, Patience, asked_wait

T = TypeVar("T")

SHORTEST_TIMEOUT_SECONDS = 5
FIRST_CONTACT_TRIES = 3
_THREADS = 8
_PASSING_STATUS = {408, 429, *range(500, 600)} - {501, 505}
_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_PASSING_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, *_NO_CONNECTION)
_ADDRESS = re.compile(r"https?://(?:[^\s/]*@)?([^\s/?#'\")]*)[^\s'\")]*")


@contextmanager
def connected(
    patience: Patience, explain: Callable[[Exception], BadInput | None], known_hub: bool = True
) -> Iterator[None]:
    """Within it, all of this process's requests to the hub are retried. They end in BadInput or Fault.

    `explain` words the errors that are the user's. Unless a hub is known to exist, the first connection gets
    only a few quick tries: this machine may have no hub at all.
    """
    hooks = get_session().event_hooks
    options: dict[str, Any] = {"event_hooks": hooks, "follow_redirects": True, "timeout": None}
    set_client_factory(lambda: _Client(patience, known_hub, **options))
    try:
        try:
            yield
        finally:
            patience.check()  # `datasets` swallows some errors, and goes on without those files.
    except (BadInput, Fault):
        raise
    except Exception as error:  # The libraries and their HTTP client share no base class.
        if isinstance(error, OSError) and error.errno:  # The volume's fault.
            raise
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        cause = cause if isinstance(cause, Exception) else error
        raise explain(cause) or Fault(describe(cause), passing=False) from None
    finally:
        set_client_factory(lambda: httpx.Client(**options))


def in_parallel(patience: Patience, call: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """An error or Ctrl-C also ends the other threads' transfers and waits."""
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            return list(pool.map(call, names))
        except BaseException:
            with patience.interrupted():
                pool.shutdown(cancel_futures=True)
            raise


def status_of(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def describe(error: Exception) -> str:
    """An error in a few words, with no token, and no more of any address than its host."""
    if isinstance(error, HfHubHTTPError):
        return _answered(error.response)
    text = _ADDRESS.sub(r"\1", str(error) or type(error).__name__)
    text = text.replace(token, "***") if (token := get_token()) else text
    return shorten(printable(" ".join(text.split()).rstrip(".")), 200)


def unavailable(problem: str, fault: Fault, other_way: str) -> Unavailable:
    if constants.is_offline_mode():
        fix = "Unset HF_HUB_OFFLINE"
    elif fault.passing:
        fix = f"Try again later, raise {PATIENCE_VARIABLE}, set HF_ENDPOINT to a mirror that works"
    else:
        fix = "Set HF_ENDPOINT to a hub that has it"
    return Unavailable(f"{problem} ({fault}). {fix}, or {other_way}.")


def _answered(response: httpx.Response) -> str:
    status = response.status_code
    return f"{response.url.host} answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip()


def _failed(request: httpx.Request, error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return f"{request.url.host} did not answer in time"
    if isinstance(error, _NO_CONNECTION):
        return f"{request.url.host} cannot be reached: {describe(error)}"
    return f"the connection to {request.url.host} broke"


class _Client(httpx.Client):
    def __init__(self, patience: Patience, known_hub: bool, **options: Any) -> None:
        super().__init__(**options)
        self._patience, self._known_hub = patience, known_hub

    def send(self, request: httpx.Request, *, stream: bool = False, **options: Any) -> httpx.Response:
        self._limit_time(request)
        backoff = Backoff(self._patience)
        persist = partial(self._persist, request, backoff, stream=stream, **options)
        if not stream:
            return persist()
        request.headers["Accept-Encoding"] = "identity"  # Or an offset would not name the same byte twice.
        response = persist()
        response.stream = _Resuming(request, response.stream, persist, backoff, self._patience)
        return response

    def _limit_time(self, request: httpx.Request) -> None:
        """Some of the libraries' requests have no time-out, and a caller in a hurry cannot afford theirs."""
        given = request.extensions["timeout"]
        limits = {part: limit or constants.HF_HUB_ETAG_TIMEOUT for part, limit in given.items()}
        if not self._patience.seconds:
            limits = {part: min(limit, SHORTEST_TIMEOUT_SECONDS) for part, limit in limits.items()}
        elif not self._known_hub:
            limits["connect"] = min(limits["connect"], SHORTEST_TIMEOUT_SECONDS)
        request.extensions["timeout"] = limits

    def _persist(self, request: httpx.Request, backoff: Backoff, **options: Any) -> httpx.Response:
        tries = 0
        while True:
            self._patience.check()
            tries += 1
            try:
                response = super().send(request, **options)
            except OfflineModeIsEnabled:
                raise self._patience.end(Fault("HF_HUB_OFFLINE is set", passing=False)) from None
            except _PASSING_ERRORS as error:
                self._known_hub |= not isinstance(error, _NO_CONNECTION)
                if not self._known_hub and (tries == FIRST_CONTACT_TRIES or backoff.is_spent()):
                    fault = Fault(_failed(request, error), passing=isinstance(error, httpx.TimeoutException))
                    raise self._patience.end(fault) from None
                backoff.after(_failed(request, error))
            else:
                self._known_hub = True
                if response.status_code not in _PASSING_STATUS:
                    return response
                response.close()
                backoff.after(_answered(response), asked_wait(response.headers))


class _Resuming(httpx.SyncByteStream):
    """The content of a file, which goes on where it broke off."""

    def __init__(
        self,
        request: httpx.Request,
        stream: Any,
        send_again: Callable[[], httpx.Response],
        backoff: Backoff,
        patience: Patience,
    ) -> None:
        self._request, self._stream, self._send_again = request, stream, send_again
        self._backoff, self._patience = backoff, patience

    def __iter__(self) -> Iterator[bytes]:
        whole_file = "Range" not in self._request.headers
        delivered = position = 0
        while True:
            try:
                for chunk in self._stream:
                    self._patience.check()
                    news, position = chunk[max(delivered - position, 0) :], position + len(chunk)
                    if news:
                        delivered = position
                        self._backoff.reset()
                        yield news
                return
            except _PASSING_ERRORS as error:
                self.close()
                self._backoff.after(_failed(self._request, error))
            if whole_file:
                self._request.headers["Range"] = f"bytes={delivered}-"
            response = self._send_again()
            self._stream = response.stream
            if not response.is_success:  # A signed address has expired, say. The caller starts afresh.
                raise ConnectionError(_answered(response))
            position = delivered if whole_file and response.status_code == httpx.codes.PARTIAL_CONTENT else 0

    def close(self) -> None:
        self._stream.close()
