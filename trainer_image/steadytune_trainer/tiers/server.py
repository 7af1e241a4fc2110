"""The peer routes. A thread serves each request, so bulk data never holds up the agent's reports."""

import hmac
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from steadytune.records import Record
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import MOST_JSON_BYTES, REQUEST_HEADER
from steadytune_trainer.tiers.node import Node
from steadytune_trainer.tiers.slots import Absent

MOST_CONNECTIONS = 1024
RETRY_SECONDS = 0.05
# Until a caller has shown the secret, and afterwards. A stream stands still while the optimizer runs.
STRANGER_SECONDS, SILENCE_SECONDS = 5, 300

Bulk = TypeVar("Bulk", m.Note, m.Stream)
_CALLS: dict[str, tuple[type[Record], Callable[[Node, Any], object]]] = {
    "/begin": (m.Begin, Node.begin),
    "/reserve": (m.Reserve, Node.reserve),
    "/prepare": (m.Reserve, Node.prepare),
    "/seal": (m.Sealed, Node.seal),
    "/miss": (m.Missed, lambda node, request: node.writer.miss(request)),
    "/send": (m.Send, Node.send),
    "/inventory": (Record, lambda node, _: node.inventory()),
    "/describe": (m.ShardId, Node.describe),
    "/verify": (m.ShardId, Node.is_intact),
    "/write": (m.Write, lambda node, request: node.writer.write(request)),
    "/abandon": (m.Write, lambda node, request: node.writer.abandon(request)),
    "/save": (m.Save, Node.save),
    "/store": (m.StoreRequest, lambda node, request: node.store.exchange(request)),
}


class _Refused(Exception):
    pass


class PeerServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, node: Node, listener: socket.socket) -> None:
        """It serves on a thread of its own until `shutdown`."""
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.node, self.socket = node, listener
        self._room = threading.BoundedSemaphore(MOST_CONNECTIONS)
        self.thread = threading.Thread(target=self.serve_forever, name="peers", daemon=True)
        self.thread.start()

    def get_request(self) -> tuple[socket.socket, Any]:
        self._room.acquire()
        try:
            return self.socket.accept()
        except OSError:  # Such as for lack of descriptors. The connection waits, and is tried again.
            self._room.release()
            time.sleep(RETRY_SECONDS)
            raise

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A peer may go away at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    timeout, disable_nagle_algorithm = STRANGER_SECONDS, True
    server: PeerServer

    def log_message(self, format: str, *args: Any) -> None:
        """A stranger's words do not belong in the pod's log."""

    def do_POST(self) -> None:
        secret, given = self.server.node.membership.secret, self.headers.get("Authorization", "")
        length = self.headers.get("Content-Length", "")
        try:
            if not (secret and hmac.compare_digest(given.encode(), f"Bearer {secret}".encode())):
                raise _Refused(HTTPStatus.UNAUTHORIZED, "the secret is missing or wrong")
            if not (length.isdecimal() and len(length) < 20):
                raise _Refused(HTTPStatus.LENGTH_REQUIRED, "the length is missing")
            self.connection.settimeout(SILENCE_SECONDS)
            self._route(int(length))
        except _Refused as refusal:
            self._reply(refusal.args[1].encode(), refusal.args[0])
        except ValidationError:
            self._reply(b"the request is malformed", HTTPStatus.BAD_REQUEST)
        except Absent as absence:
            self._reply(str(absence).encode(), HTTPStatus.CONFLICT)

    def _route(self, length: int) -> None:
        node = self.server.node
        if self.path == "/fill":
            self._answer(node.fill(self._bulk_request(m.Note, length), self.rfile))
        elif self.path == "/stream":
            node.writer.stream(self._bulk_request(m.Stream, length), self.rfile)
            self._answer(None)
        elif length > MOST_JSON_BYTES:
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the request is too large")
        elif self.path == "/read":
            self._read(m.Read.model_validate_json(self.rfile.read(length)))
        elif self.path in _CALLS:
            kind, method = _CALLS[self.path]
            self._answer(method(node, kind.model_validate_json(self.rfile.read(length))))
        else:
            raise _Refused(HTTPStatus.NOT_FOUND, "there is no such route")

    def _bulk_request(self, kind: type[Bulk], length: int) -> Bulk:
        request = kind.model_validate_json(self.headers.get(REQUEST_HEADER, ""))
        if request.bytes != length:
            raise _Refused(HTTPStatus.BAD_REQUEST, "the length is not the shard's")
        return request

    def _read(self, request: m.Read) -> None:
        with self.server.node.slots.using(request.shard) as slot, open(slot.path, "rb") as file:  # noqa: PTH123
            total = sum(length for _, length in request.ranges)
            if total > slot.bytes or any(start + length > slot.bytes for start, length in request.ranges):
                raise _Refused(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, "that is more than the shard")
            self._begin_reply(HTTPStatus.OK, total)
            for start, length in request.ranges:
                if length:
                    self.connection.sendfile(file, start, length)

    def _answer(self, value: object) -> None:
        self._reply(to_json(value, bytes_mode="base64"), HTTPStatus.OK)

    def _reply(self, body: bytes, status: HTTPStatus) -> None:
        self._begin_reply(status, len(body))
        self.wfile.write(body)

    def _begin_reply(self, status: HTTPStatus, length: int) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
