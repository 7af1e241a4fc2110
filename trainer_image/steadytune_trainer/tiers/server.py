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
from typing import Any

from pydantic import ValidationError

from steadytune.records import Record
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import MOST_JSON_BYTES, REQUEST_HEADER
from steadytune_trainer.tiers.node import Node
from steadytune_trainer.tiers.slots import Absent

MOST_CONNECTIONS = 1024
RETRY_SECONDS = 0.05
# Until a caller has shown the secret, and afterwards. A stream stands still while the optimizer runs.
STRANGER_SECONDS, SILENCE_SECONDS = 5, 300

_CALLS: dict[str, tuple[type[Record], Callable[[Node, Any], Record | None]]] = {
    "/begin": (m.Begin, Node.begin),
    "/reserve": (m.Reserve, Node.reserve),
    "/prepare": (m.Reserve, Node.prepare),
    "/seal": (m.Sealed, Node.seal),
    "/miss": (m.Missed, lambda node, request: node.writer.miss(request)),
    "/send": (m.Send, Node.send),
    "/inventory": (m.Nothing, lambda node, _: node.inventory()),
    "/describe": (m.ShardId, Node.describe),
    "/verify": (m.ShardId, Node.verify),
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

    @property
    def _node(self) -> Node:
        return self.server.node

    def do_POST(self) -> None:
        self._guarded(self._call)

    def do_PUT(self) -> None:
        self._guarded(self._take_bulk)

    def log_message(self, format: str, *args: Any) -> None:
        """A stranger's words do not belong in the pod's log."""

    def _guarded(self, work: Callable[[int], None]) -> None:
        secret, given = self._node.membership.secret, self.headers.get("Authorization", "")
        length = self.headers.get("Content-Length", "")
        try:
            if not (secret and hmac.compare_digest(given.encode(), f"Bearer {secret}".encode())):
                raise _Refused(HTTPStatus.UNAUTHORIZED, "the secret is missing or wrong")
            if not (length.isdecimal() and len(length) < 20):
                raise _Refused(HTTPStatus.LENGTH_REQUIRED, "the length is missing")
            self.connection.settimeout(SILENCE_SECONDS)
            work(int(length))
        except _Refused as refusal:
            self._reply(refusal.args[1].encode(), refusal.args[0])
        except ValidationError:
            self._reply(b"the request is malformed", HTTPStatus.BAD_REQUEST)
        except Absent as absence:
            self._reply(str(absence).encode(), HTTPStatus.CONFLICT)

    def _call(self, length: int) -> None:
        if length > MOST_JSON_BYTES:
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the request is too large")
        body = self.rfile.read(length)
        if self.path == "/read":
            return self._read(m.Read.model_validate_json(body))
        if self.path not in _CALLS:
            raise _Refused(HTTPStatus.NOT_FOUND, "there is no such route")
        kind, method = _CALLS[self.path]
        answer = method(self._node, kind.model_validate_json(body)) or m.Nothing()
        return self._reply(answer.model_dump_json().encode())

    def _take_bulk(self, length: int) -> None:
        header = self.headers.get(REQUEST_HEADER, "")
        if self.path not in ("/fill", "/stream"):
            raise _Refused(HTTPStatus.NOT_FOUND, "there is no such route")
        request = (m.Note if self.path == "/fill" else m.Stream).model_validate_json(header)
        if request.bytes != length:
            raise _Refused(HTTPStatus.BAD_REQUEST, "the length is not the shard's")
        if isinstance(request, m.Note):
            self._reply(self._node.fill(request, self.rfile).model_dump_json().encode())
        else:
            self._node.writer.stream(request, self.rfile)
            self._reply(b"{}")

    def _read(self, request: m.Read) -> None:
        with self._node.slots.using(request.shard) as slot, open(slot.path, "rb") as file:  # noqa: PTH123
            total = sum(length for _, length in request.ranges)
            if total > slot.bytes or any(start + length > slot.bytes for start, length in request.ranges):
                raise _Refused(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, "that is more than the shard")
            self._begin_reply(HTTPStatus.OK, total)
            for start, length in request.ranges:
                if length:
                    self.connection.sendfile(file, start, length)

    def _reply(self, body: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin_reply(status, len(body))
        self.wfile.write(body)

    def _begin_reply(self, status: HTTPStatus, length: int) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
