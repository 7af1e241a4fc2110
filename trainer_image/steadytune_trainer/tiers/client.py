"""Calls an agent's tiers. Bulk data goes straight between the socket and memory."""

import hmac
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from types import NoneType
from typing import TypeVar

from pydantic import Base64UrlBytes, TypeAdapter

from steadytune.records import Record
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.slots import Slot

REQUEST_HEADER = "Steadytune-Request"
"""Holds the request where the body is bulk data."""
MOST_JSON_BYTES = 16 << 20

R = TypeVar("R")


def peer_secret(token: str) -> str:
    """From the bearer token of the driver's orders. It opens the job's peer routes, and nothing else."""
    return hmac.new(token.encode(errors="replace"), b"peers", "sha256").hexdigest()


class Unreachable(ConnectionError):
    """The agent did not answer, or it refused."""

    timed_out = False


@dataclass(frozen=True)
class Peer:
    address: m.Address
    secret: str
    timeout_seconds: float | None
    """For each read or write on the socket."""

    def begin(self, request: m.Begin) -> None:
        self._call("begin", request, NoneType)

    def reserve(self, request: m.Reserve) -> m.Reserved:
        return self._call("reserve", request, m.Reserved)

    def prepare(self, request: m.Reserve) -> m.Reserved:
        return self._call("prepare", request, m.Reserved)

    def seal(self, request: m.Sealed) -> None:
        self._call("seal", request, NoneType)

    def miss(self, request: m.Missed) -> None:
        self._call("miss", request, NoneType)

    def send(self, request: m.Send) -> m.Sent:
        return self._call("send", request, m.Sent)

    def inventory(self) -> m.Inventory:
        return self._call("inventory", Record(), m.Inventory)

    def contents(self, shard: m.ShardId) -> m.Contents:
        return m.Contents.model_validate_json(self._call("describe", shard, m.Sealed).contents)

    def is_intact(self, shard: m.ShardId) -> bool:
        return self._call("verify", shard, bool)

    def write(self, request: m.Write) -> list[m.Receipt]:
        return self._call("write", request, list[m.Receipt])

    def abandon(self, request: m.Write) -> list[m.Receipt]:
        return self._call("abandon", request, list[m.Receipt])

    def save(self, request: m.Save) -> m.SaveState:
        return self._call("save", request, m.SaveState)

    def store(self, request: m.StoreRequest) -> list[tuple[str, bytes]]:
        return self._call("store", request, list[tuple[str, Base64UrlBytes]])

    def fill(self, note: m.Note, slot: Slot) -> m.Sent:
        with self._connection() as connection, open(slot.path, "rb") as file:  # noqa: PTH123
            self._begin_bulk(connection, "fill", note, note.bytes)
            connection.sock.sendfile(file, 0, note.bytes)
            return self._answer(connection, m.Sent)

    def stream(self, request: m.Stream, blocks: Iterable[memoryview]) -> None:
        with self._connection() as connection:
            self._begin_bulk(connection, "stream", request, request.bytes)
            for block in blocks:
                connection.sock.sendall(block)
            self._answer(connection, NoneType)

    def read(self, request: m.Read) -> Iterator[bytearray]:
        """The bytes of each range."""
        with self._connection() as connection:
            connection.request("POST", "/read", request.model_dump_json().encode(), self._headers)
            with self._response(connection) as response:
                for _, length in request.ranges:
                    if response.readinto(buffer := bytearray(length)) != length:
                        raise HTTPException("its answer was cut short")
                    yield buffer

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.secret}"}

    def _call(self, route: str, request: Record, answer: type[R]) -> R:
        with self._connection() as connection:
            with suppress(BrokenPipeError):  # The answer says why.
                connection.request("POST", f"/{route}", request.model_dump_json().encode(), self._headers)
            return self._answer(connection, answer)

    def _begin_bulk(self, connection: HTTPConnection, route: str, request: Record, length: int) -> None:
        more = {REQUEST_HEADER: request.model_dump_json(), "Content-Length": str(length)}
        connection.request("POST", f"/{route}", headers=self._headers | more)

    def _answer(self, connection: HTTPConnection, answer: type[R]) -> R:
        with self._response(connection) as response:
            return TypeAdapter(answer).validate_json(response.read(MOST_JSON_BYTES))

    def _response(self, connection: HTTPConnection) -> HTTPResponse:
        response = connection.getresponse()
        if response.status != HTTPStatus.OK:
            with response:
                raise HTTPException(response.read(500).decode(errors="replace"))
        return response

    @contextmanager
    def _connection(self) -> Iterator[HTTPConnection]:
        address = self.address
        try:
            with closing(HTTPConnection(address.host, address.port, self.timeout_seconds)) as connection:
                yield connection
        except (OSError, HTTPException, ValueError) as error:
            failure = Unreachable(f"The agent at {address}: {str(error).rstrip('.')}.")
            failure.timed_out = isinstance(error, TimeoutError)
            raise failure from None
