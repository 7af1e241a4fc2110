"""The peer routes refuse a caller without the secret, and bound what they take from one who has it."""

import errno
import socket
from dataclasses import replace
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

import pytest
import xxhash

from steadytune.spec.jobfile import parse_spec
from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers import server
from steadytune_trainer.tiers.client import MOST_JSON_BYTES, REQUEST_HEADER, Unreachable
from tests.nodes import SECRET, Nodes

DATA = b"0123456789"
SHARD = m.ShardId(snapshot=SnapshotId(attempt=2, step=1), rank=0)
NOTE = m.Note(shard=SHARD, ranks=2, bytes=10, xxh3=xxhash.xxh3_64_hexdigest(DATA), time=datetime.now(UTC))
BUDGET = m.Budget(slots=2, replica_slots=2)
ROUTES = [*server._CALLS, "/read", "/fill", "/stream"]


def reservation(**changes):
    facts = {"attempt": 2, "shard": SHARD, "ranks": 2, "bytes": 10, "kind": m.Kind.REPLICA, "budget": BUDGET}
    return m.Reserve(**facts | changes)


@pytest.fixture
def nodes(tmp_path):
    """The first holds a shard, and the second expects its replicas."""
    nodes = Nodes(lambda *_: None)
    nodes.run(2, parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "nodes": 2}), tmp_path)
    facts = {"attempt": 2, "ranks": 2, "origin": None, "writing": None, "base": False}
    for index in (0, 1):
        nodes.peer(index).begin(
            m.Begin(peers=list(map(nodes.address, (0, 1))), replicas_of=[1 - index], **facts)
        )
    Path(nodes.peer(0).reserve(reservation(kind=m.Kind.OWN)).path).write_bytes(DATA)
    nodes.peer(0).seal(m.Sealed(note=NOTE))
    yield nodes
    nodes.close()


def status(nodes, route, body=b"", secret=SECRET, node=0, **headers):
    connection = HTTPConnection("127.0.0.1", nodes.address(node).port)
    headers |= {"Authorization": f"Bearer {secret}"} if secret is not None else {}
    connection.request("POST", route, body, headers)
    return connection.getresponse().status


@pytest.mark.parametrize("secret", [None, "", "wrong", "sécret"])
def test_no_route_answers_without_the_secret(nodes, secret):
    assert {status(nodes, route, secret=secret) for route in ROUTES} == {401}


def test_an_agent_that_has_had_no_order_has_no_secret_to_match(nodes):
    nodes[0].membership.secret = ""

    assert status(nodes, "/inventory", b"{}", secret="") == 401


def test_requests_are_bounded(nodes):
    assert status(nodes, "/seal", **{"Content-Length": str(MOST_JSON_BYTES + 1)}) == 413
    assert status(nodes, "/seal", **{"Content-Length": "-1"}) == 411
    assert status(nodes, "/reserve", b"[") == status(nodes, "/fill") == 400
    assert status(nodes, "/../run.json") == 404
    too_many = reservation().model_dump_json().replace('"slots":2', '"slots":99')
    assert status(nodes, "/reserve", too_many.encode()) == 400


@pytest.mark.parametrize("ranges", [[(5, 6)], [(0, 10), (0, 10)]])
def test_no_read_goes_past_a_shard(nodes, ranges):
    assert list(nodes.peer(0).read(m.Read(shard=SHARD, ranges=[(2, 3), (9, 1)]))) == [b"234", b"9"]
    with pytest.raises(Unreachable, match="more than the shard"):
        list(nodes.peer(0).read(m.Read(shard=SHARD, ranges=ranges)))


def test_a_peer_gets_no_more_memory_than_is_planned_and_free(nodes):
    holder = nodes.peer(1)

    assert holder.reserve(reservation(shard=SHARD.model_copy(update={"rank": 7}))).path is None
    assert holder.reserve(reservation(bytes=1 << 60)) == m.Reserved(short=True)
    for step in range(1, 9):
        shard = m.ShardId(snapshot=SnapshotId(attempt=2, step=step), rank=0)
        assert len(holder.reserve(reservation(shard=shard)).live) <= BUDGET.replica_slots
    with pytest.raises(Unreachable, match="Attempt 1 is over"):
        holder.reserve(reservation(attempt=1))


def test_a_replica_needs_its_slot_and_its_size(nodes):
    def fill(note, body):
        return status(nodes, "/fill", body, node=1, **{REQUEST_HEADER: note.model_dump_json()})

    assert fill(NOTE, b"") == 400
    assert fill(NOTE.model_copy(update={"bytes": 0}), b"") == 409
    nodes.peer(1).reserve(reservation())
    assert fill(NOTE.model_copy(update={"bytes": 0}), b"") == 409
    assert nodes.snapshots() == []


def test_a_replica_that_does_not_match_its_hash_does_not_count(nodes):
    request = m.Send(shard=SHARD, nodes=[1], budget=BUDGET)
    Path(nodes[0].inventory().copies[0].path).write_bytes(DATA[::-1])

    assert "does not match its hash" in nodes.peer(0).send(request).error
    assert nodes[1].inventory().copies == nodes[0].inventory().copies == []


def test_a_refusal_names_the_agent_and_not_the_secret(nodes):
    with pytest.raises(Unreachable, match=r"^The agent at 127.0.0.1:\d+: the secret is missing or wrong\.$"):
        replace(nodes.peer(0), secret="other").inventory()


def test_a_failed_accept_is_tried_again(nodes, monkeypatch):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 3

    def accept_after_errors(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_after_errors)

    assert nodes.peer(0).inventory().copies[0].note == NOTE
    assert errors == []
