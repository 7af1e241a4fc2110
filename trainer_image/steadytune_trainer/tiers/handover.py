"""What an agent does without workers, so that the newest snapshot does not go with its pod."""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from steadytune.status.snapshots import Flush, Holding, SnapshotId, covered
from steadytune.store.retention import must_keep
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Unreachable
from steadytune_trainer.tiers.node import Node

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
TRIES = 3
"""Each try after the first follows a peer that left meanwhile. Those that the volume fails do not count."""
Survey = dict[m.Address, m.Inventory]


def flush(node: Node, progress: Flush, save: Callable[[m.Save], m.SaveState]) -> m.SaveState:
    """One try at writing that snapshot, after any older one that must be kept."""
    survey = node.membership.survey()
    for snapshot in _with_must_save(node, progress.snapshot, survey):
        ranks = [each.ranks for each in _holdings(survey) if each.snapshot == snapshot]
        name, state = f"flush-{secrets.token_hex(8)}", m.SaveState(over=not ranks)
        while not (state.over or state.stuck):
            progress.fraction = state.fraction
            state = save(m.Save(save=name, snapshot=snapshot, ranks=ranks[0], taken=True))
        if not state.checkpoint:
            break
    progress.error = None if state.checkpoint else state.error or "A shard of it cannot be found."
    progress.over = bool(state.checkpoint or state.superseded)
    return state


def secure(node: Node, on_failure: Callable[[Flush], None]) -> bool:
    """Before a node leaves: its shards go to a peer that stays or, failing that, the whole to the volume.

    Returns whether any peer stays.
    """
    membership, tries = node.membership, 0
    while True:
        survey = membership.survey()
        staying = {address: inventory for address, inventory in survey.items() if not inventory.leaving}
        holdings = node.inventory().holdings
        if tries == TRIES or not holdings:
            return bool(staying)
        whole = covered(_holdings(survey))
        own = max(each.snapshot for each in holdings)
        # A peer that is too slow to answer may have the rest of our own newest.
        newest = next(iter(whole), own)
        if any(each.saved and each.saved.order >= newest.order for each in survey.values()):
            return bool(staying)
        needed = _with_must_save(node, newest, survey)
        if len(survey) < len(membership.peers) and own != newest:
            _hand_over(node, own, needed, staying)
        if all(_hand_over(node, each, needed, staying) for each in needed):
            return bool(staying)

        committer = membership.peer(next(iter(staying or survey), membership.peers[membership.index]))
        log.info("No peer can take step %d, so it goes to the volume.", newest.step)
        try:
            state = flush(node, progress := Flush(snapshot=newest), committer.save)
        except Unreachable:
            tries += 1
            continue
        if progress.over:
            return bool(staying)
        if whole and state.error:
            on_failure(progress)
            time.sleep(RETRY_SECONDS)
        elif (tries := tries + 1) == TRIES:
            log.warning("Step %d is lost with this pod. %s", newest.step, progress.error)


def _holdings(survey: Survey) -> list[Holding]:
    return [holding for inventory in survey.values() for holding in inventory.holdings]


def _with_must_save(node: Node, snapshot: SnapshotId, survey: Survey) -> list[SnapshotId]:
    """The snapshot, after an older one that must be kept and is only in memory."""
    membership, first = node.membership, m.ShardId(snapshot=snapshot, rank=0)
    saved = [each.saved.order for each in survey.values() if each.saved]
    for address in (address for address, inventory in survey.items() if inventory.copy_of(first)):
        try:
            contents = membership.peer(address).contents(first)
        except Unreachable:
            continue
        must_save = contents.must_save
        if must_save is None or must_save == snapshot or must_save not in covered(_holdings(survey)):
            break
        unsaved = all(order < must_save.order for order in saved)
        if unsaved and must_keep(must_save.step, contents.manifest.loop.scores, membership.spec):
            return [must_save, snapshot]
    return [snapshot]


def _hand_over(node: Node, snapshot: SnapshotId, needed: list[SnapshotId], staying: Survey) -> bool:
    """The peers keep what they could restart from, in case this node dies before it is done."""
    held = _holdings(staying)
    safe = {rank for each in held if each.snapshot == snapshot for rank in each.shards}
    mine = {rank for each in node.inventory().holdings if each.snapshot == snapshot for rank in each.shards}
    keep = {snapshot, *needed, *covered(held)[:1], *filter(None, [node.writer.snapshot])}
    budget = m.Budget(keep_replicas=list(keep))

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
