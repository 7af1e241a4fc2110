"""The c10d store, which only those with the job's secret can use."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.ranks.rendezvous import AgentStore
from steadytune_trainer.tiers.client import Unreachable
from tests.nodes import Nodes


@pytest.fixture
def leader(tmp_path):
    nodes = Nodes(lambda *_: None)
    nodes.run(1, parse_spec({"model": {"name": "m"}, "data": {"train": "d"}}), tmp_path)
    yield nodes.peer(0)
    nodes.close()


def test_many_ranks_learn_of_each_other(leader):
    def meet(rank):
        store = AgentStore(leader, 1)
        store.set(f"address/{rank}", bytes([rank, 0, 255]))
        return store.add("count", 1), [store.get(f"address/{other}")[0] for other in range(64)]

    with ThreadPoolExecutor(64) as threads:
        counts, seen = zip(*threads.map(meet, range(64)), strict=True)

    assert sorted(counts) == list(range(1, 65))
    assert all(each == list(range(64)) for each in seen)


def test_a_stranger_and_a_straggler_can_neither_read_nor_write(leader):
    AgentStore(leader, 1).set("old", "1")
    store = AgentStore(leader, 2)
    store.set("key", "private")

    for other, words in [
        (AgentStore(replace(leader, secret="guess"), 2), "secret"),
        (AgentStore(leader, 1), "over"),
    ]:
        with pytest.raises(Unreachable, match=words):
            other.get("key")
        with pytest.raises(Unreachable, match=words):
            other.set("key", "forged")
    with socket.create_connection((leader.address.host, leader.address.port)) as connection:
        connection.sendall(b"POST /store HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.0 401"
    assert (store.check(["old"]), store.get("key")) == (False, b"private")
