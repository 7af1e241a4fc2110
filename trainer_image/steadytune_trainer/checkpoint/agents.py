"""The job's agents, as the workers know them: where each is, and what it had in memory at the start."""

import socket
from dataclasses import dataclass

from steadytune.status.snapshots import SnapshotId, covered
from steadytune.units import seconds
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.tiers import plan
from steadytune_trainer.tiers.client import Peer
from steadytune_trainer.tiers.messages import Address, Begin, Inventory, ShardId


@dataclass(frozen=True)
class NodeAgent:
    address: Address
    pid: int
    inventory: Inventory


class Agents:
    def __init__(self, context: CommonContext) -> None:
        """All ranks must call it. The agents learn each other's addresses from their workers."""
        assignment, group = context.assignment, context.group
        self._assignment, launch = assignment, assignment.launch
        self.workers = assignment.ranks // launch.spec.nodes
        self.node, self._place = divmod(assignment.rank, self.workers)
        self.is_first = self._place == 0
        """Whether this worker speaks for its node."""
        self.own = Peer(Address(host="127.0.0.1", port=assignment.peer_port), assignment.peer_secret, None)
        mine = None
        if self.is_first:
            address = Address(host=_own_host(launch.leader_address), port=assignment.peer_port)
            mine = NodeAgent(address, assignment.agent_pid, self.own.inventory())
        self.members = list(filter(None, group.gather(mine)))

    def peer(self, node: int) -> Peer:
        patience = seconds(self._assignment.launch.spec.recovery.hang_timeout)
        return self.own if node == self.node else Peer(self.members[node].address, self.own.secret, patience)

    def snapshots(self, copies: int = 1) -> list[SnapshotId]:
        """Those that are whole, the newest first."""
        return covered((each for member in self.members for each in member.inventory.holdings), copies)

    def ranks_of(self, snapshot: SnapshotId) -> int:
        holdings = (each for member in self.members for each in member.inventory.holdings)
        return next(each.ranks for each in holdings if each.snapshot == snapshot)

    def forget(self, shard: ShardId, node: int) -> None:
        inventory = self.members[node].inventory
        inventory.copies = [each for each in inventory.copies if each.note.shard != shard]

    def holders(self, replicas: int) -> list[list[int]]:
        """For each node, the nodes that hold its replicas."""
        hosts = self._assignment.launch.hosts or list(map(str, range(len(self.members))))
        return plan.holders(hosts, replicas)

    def ranks_with_our_slices(self, replicas: int) -> list[int]:
        """Where every node has the state: the ranks in our place on the nodes whose replicas we hold."""
        return [node * self.workers + self._place for node in self._sources(replicas)]

    def begin(self, tiers: plan.Tiers, origin: SnapshotId | None, writing: SnapshotId | None) -> None:
        """Tells this node's agent where the attempt begins, and what it is to hold."""
        if not self.is_first:
            return
        sources, ranks = self._sources(tiers.replicas), self._assignment.ranks
        request = Begin(
            attempt=self._assignment.attempt,
            peers=[member.address for member in self.members],
            ranks=ranks,
            replicas_of=[rank for rank in range(ranks) if rank // self.workers in sources],
            origin=origin,
            writing=writing,
            base=tiers.base,
        )
        self.own.begin(request)

    def _sources(self, replicas: int) -> list[int]:
        """The nodes whose replicas this one holds."""
        return [node for node, holders in enumerate(self.holders(replicas)) if self.node in holders]


def _own_host(leader: str) -> str:
    """Our address on the way to the leader. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(leader, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
