"""What an agent does without workers, so that the newest snapshot does not go with its pod."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from steadytune.snapshots import SnapshotId, covered
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Unreachable
from steadytune_trainer.tiers.node import Node

log = logging.getLogger(__name__)

TRIES = 3
"""Each try after the first follows a peer that left meanwhile."""
Survey = dict[m.Address, m.Inventory]


def flush(
    node: Node,
    snapshot: SnapshotId,
    save: Callable[[m.Save], m.SaveState],
    on_progress: Callable[[float], None],
) -> str | None:
    """Returns when the snapshot is on the volume, or else with the reason why it is not."""
    ranks = [each.ranks for each in node.inventory().holdings if each.snapshot == snapshot]
    name = f"flush-{node.membership.attempt}-{snapshot.attempt}-{snapshot.step}"
    state = m.SaveState(over=not ranks)
    while not (state.over or state.stuck):
        on_progress(state.fraction)
        state = save(m.Save(save=name, snapshot=snapshot, ranks=ranks[0]))
    return None if state.checkpoint else state.error or "A shard of it is gone."


def secure(node: Node) -> None:
    """Before a node leaves: its shards go to a peer that stays or, failing that, the whole to the volume."""
    membership = node.membership
    for _ in range(TRIES if node.inventory().holdings else 0):
        survey = membership.survey()
        holdings = [holding for inventory in survey.values() for holding in inventory.holdings]
        own = max((each.snapshot for each in node.inventory().holdings), key=lambda each: each.order)
        # A peer that is too slow to answer may have the rest of our own newest.
        newest = next(iter(covered(holdings)), own)
        if any(each.saved and each.saved.order >= newest.order for each in survey.values()):
            return
        staying = {address: inventory for address, inventory in survey.items() if not inventory.leaving}
        if len(survey) < len(membership.peers) and own != newest:
            _hand_over(node, own, staying)
        if _hand_over(node, newest, staying):
            return
        committer = membership.peer(next(iter(staying or survey), membership.peers[membership.index]))
        log.info("No peer can take step %d, so it goes to the volume.", newest.step)
        with suppress(Unreachable):
            if error := flush(node, newest, committer.save, lambda _: None):
                log.warning("Step %d is lost with this pod. %s", newest.step, error)
            return


def _hand_over(node: Node, snapshot: SnapshotId, staying: Survey) -> bool:
    """The peers keep what they could restart from, in case this node dies before it is done."""
    held = [holding for inventory in staying.values() for holding in inventory.holdings]
    safe = {rank for each in held if each.snapshot == snapshot for rank in each.shards}
    mine = {rank for each in node.inventory().holdings if each.snapshot == snapshot for rank in each.shards}
    budget = m.Budget(keep_replicas=[snapshot, *covered(held)[:1], *filter(None, [node.writer.snapshot])])

    def send(rank: int) -> bool:
        shard = m.ShardId(snapshot=snapshot, rank=rank)
        # Its usual holder has slots for it.
        usual = sorted(staying, key=lambda to: all(c.note.shard.rank != rank for c in staying[to].copies))
        return any(
            not each.error
            for each in map(partial(node.replicate, shard, budget=budget, handover=True), usual)
        )

    with ThreadPoolExecutor(max(1, len(mine))) as threads:
        done = all(threads.map(send, mine - safe))
    if done and mine:
        log.info("Handed step %d over to a peer.", snapshot.step)
    return done
