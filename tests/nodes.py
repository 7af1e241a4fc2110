"""The agents' tiers on threads of this process, each behind its real peer routes."""

import socket
import threading

from steadytune.status.snapshots import Flush, covered
from steadytune.store.folder import RunFolder
from steadytune_trainer.tiers import handover
from steadytune_trainer.tiers.client import Peer
from steadytune_trainer.tiers.messages import Address
from steadytune_trainer.tiers.node import Node
from steadytune_trainer.tiers.server import PeerServer
from tests.runs import PATIENCE_SECONDS, wait_for

SECRET = "secret"


def free_all(slots):
    """As the end of the agent's process would."""
    with slots.changed:
        for slot in list(slots._slots):
            slots._free(slot)


class Nodes:
    def __init__(self, on_event):
        self._on_event, self._nodes = on_event, {}

    def __getitem__(self, index):
        return self._nodes[index][0]

    def address(self, index):
        return Address(host="127.0.0.1", port=self._nodes[index][1].server_address[1])

    def peer(self, index):
        return Peer(self.address(index), SECRET, PATIENCE_SECONDS)

    def run(self, attempt, spec, path):
        """Those that are lost or new begin empty."""
        for index in self._nodes.keys() - range(spec.nodes):
            self.lose(index)
        for index in range(spec.nodes):
            if index not in self._nodes:
                listener = socket.create_server(("127.0.0.1", 0))
                node = Node(RunFolder(path), index, self._on_event)
                self._nodes[index] = node, PeerServer(node, listener)
            self[index].membership.secret = SECRET
            self[index].membership.run(attempt, spec)

    def end_attempt(self):
        for index in self._nodes:
            self[index].end_attempt()

    def snapshots(self, copies=1):
        nodes = [node for node, _ in self._nodes.values()]
        return covered((each for node in nodes for each in node.inventory().holdings), copies)

    def flush(self):
        for snapshot in self.snapshots()[:1]:
            handover.flush(self[0], Flush(snapshot=snapshot), self[0].save)

    def lose(self, index):
        node, server = self._nodes.pop(index)
        server.socket.shutdown(socket.SHUT_RDWR)
        threading.Thread(target=lambda: (server.shutdown(), server.server_close()), daemon=True).start()
        node.writer.abandon_unless(lambda _: False)
        if commit := node._commit:
            commit.give_up()
        free_all(node.slots)

    def await_saves(self):
        for commit in filter(None, [self[index]._commit for index in self._nodes]):
            wait_for(lambda commit=commit: commit.wait(1).over, "a save to end")

    def close(self):
        """No save is left to touch the folder later."""
        self.await_saves()
        for index in list(self._nodes):
            self.lose(index)
