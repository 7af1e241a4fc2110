"""One try at making a snapshot a checkpoint. It has each shard written by an agent that holds it, and then
publishes the manifest. Usually the leader's agent does this, but any can.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from steadytune.events import Event, EventType
from steadytune.status.checkpoints import CheckpointStatus, SaveTimings
from steadytune.store import checkpoints, files, logs, retention
from steadytune.store.attempts import Superseded
from steadytune.store.manifest import Damaged, Manifest, Shard, best_first
from steadytune.units import seconds, show_bytes, show_seconds
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.client import Peer, Unreachable
from steadytune_trainer.tiers.membership import Membership
from steadytune_trainer.tiers.shard_file import shard_name

log = logging.getLogger(__name__)

OnEvent = Callable[[Event, CheckpointStatus | None], object]


class _Failed(Exception):
    """Without a message, the save was only interrupted by a failure that is reported by itself."""


class Commit:
    def __init__(self, request: m.Save, membership: Membership, on_event: OnEvent) -> None:
        self.request, self.state = request, m.SaveState()
        self._membership, self._on_event, self._spec = membership, on_event, membership.spec
        self._checkpoint = membership.place_of(request.snapshot)
        self._began = time.monotonic()
        self._advanced_at: float | None = self._began
        """Our own last progress on the volume. None while the writers, who tell theirs, are at work."""
        self._writers: dict[int, m.Address] = {}
        self._lost: set[tuple[m.Address, int]] = set()
        """The writers that have failed a rank."""
        self._cause = ""
        self._given_up, self._lock, self._over = False, threading.Lock(), threading.Event()
        self.is_removing = False

    def start(self) -> None:
        """Call it once the agent's peers can learn of this commit."""
        threading.Thread(target=self._run, name="commit", daemon=True).start()

    @property
    def may_publish(self) -> bool:
        return not (self._given_up or self.state.over)

    def wait(self, most_seconds: float) -> m.SaveState:
        """Those who wait also keep the deadline, as the committing thread may be the one that is stuck."""
        timeout = self._spec.recovery.hang_timeout
        over, advanced_at = self._over.wait(most_seconds), self._advanced_at
        if not over and advanced_at and time.monotonic() - advanced_at > seconds(timeout):
            self.give_up(f"The volume has not answered for {timeout}.")
            self.state.stuck = True
        return self.state.model_copy()

    def give_up(self, error: str = "") -> None:
        """It will not commit, even if a stuck call returns. Only the first reason counts."""
        with self._lock:
            if self._given_up or self.state.checkpoint:
                return
            self._given_up = True
        if error and not self.state.superseded:
            step = self._checkpoint.step
            message = self.state.error = f"The save of step {step} failed and will be tried again. {error}"
            self._on_event(Event.now(EventType.SAVE_FAILED, message, step=step), None)

    def _run(self) -> None:
        try:
            if not self._is_committed():
                self._publish(self._collect())
        except Superseded as error:
            self.state.superseded, self.state.error = error.number, str(error)
            self._clean_up("")
        except (_Failed, Unreachable) as error:
            self._clean_up(str(error))
        except OSError as error:
            self._clean_up(files.explain(error))
        except Exception as error:  # A bug must not end the saves unseen.
            log.exception("The commit of step %d has failed.", self._checkpoint.step)
            self._clean_up(f"{type(error).__name__}: {error}")
        finally:
            self.state.over, self.state.stuck, self.is_removing = True, False, False
            self._over.set()

    def _is_committed(self) -> bool:
        """By another agent, or by this one before its peers were replaced."""
        with suppress(Damaged):
            if self._checkpoint.is_committed():
                self.state.checkpoint = self._checkpoint.status(self._checkpoint.read_manifest())
        return self.state.checkpoint is not None

    def _collect(self) -> list[m.Receipt]:
        """When a writer is lost, another holder of its shards takes over."""
        ranks, self._advanced_at = range(self.request.ranks), None
        receipts = {rank: m.Receipt(rank=rank) for rank in ranks}
        peers = self._membership.peers
        is_ours = self.request.snapshot.attempt == self._membership.attempt and self._membership.running
        if is_ours and not self.request.taken:
            self._writers = {rank: peers[rank * len(peers) // len(ranks)] for rank in ranks}
        while pending := [rank for rank in ranks if not receipts[rank].note]:
            self._check_wanted()
            self._assign([rank for rank in pending if rank not in self._writers])
            for receipt in self._ask(Peer.write, pending):
                self._check(receipt)
                receipts[receipt.rank] = receipt
                if receipt.absent:
                    self._lost.add((self._writers.pop(receipt.rank), receipt.rank))
            self.state.fraction = sum(each.fraction for each in receipts.values()) / len(ranks)
        return list(receipts.values())

    def _assign(self, ranks: list[int]) -> None:
        survey = self._membership.survey() if ranks else {}
        if any(each.removing == self.request.snapshot for each in survey.values()):
            raise _Failed("Another node is clearing away an earlier try.")
        for rank in ranks:
            shard = m.ShardId(snapshot=self.request.snapshot, rank=rank)
            copies = [(address, each.copy_of(shard)) for address, each in survey.items()]
            kinds = {at: copy.kind for at, copy in copies if copy and (at, rank) not in self._lost}
            if not kinds and self.request.taken and len(survey) < len(self._membership.peers):
                raise _Failed(f"No node that answers has the shard of rank {rank}.")
            if not kinds:
                raise _Failed(self._cause and f"No other node has the shard of rank {rank}. {self._cause}")
            self._writers[rank] = min(kinds, key=lambda address: kinds[address] is not m.Kind.OWN)

    def _ask(self, route: Callable[[Peer, m.Write], list[m.Receipt]], ranks: list[int]) -> list[m.Receipt]:
        """Asks the writers of those ranks. One that does not answer has none of its shards."""
        shards = defaultdict(list)
        for rank in ranks:
            shards[self._writers[rank]].append(rank)

        def ask(address: m.Address) -> list[m.Receipt]:
            write = m.Write(save=self.request.save, snapshot=self.request.snapshot, shards=shards[address])
            try:
                return route(self._membership.peer(address), write)
            except Unreachable as error:
                self._cause = str(error)
                return [m.Receipt(rank=rank, absent=True) for rank in write.shards]

        with ThreadPoolExecutor(max(1, len(shards))) as threads:
            return [receipt for answer in threads.map(ask, shards) for receipt in answer]

    def _check(self, receipt: m.Receipt) -> None:
        timeout = self._spec.recovery.hang_timeout
        if receipt.superseded:
            raise Superseded(receipt.superseded)
        if receipt.error:
            raise _Failed(receipt.error)
        if not receipt.note and receipt.idle_seconds > seconds(timeout):
            self.state.stuck = receipt.running
            raise _Failed(
                f"The volume has not answered rank {receipt.rank} for {timeout}."
                if receipt.running
                else f"Rank {receipt.rank} has not taken its snapshot within {timeout}."
            )

    def _check_wanted(self) -> None:
        if self._given_up:
            raise _Failed

    def _advance(self) -> None:
        self._advanced_at = time.monotonic()

    def _contents(self) -> m.Contents:
        first = m.ShardId(snapshot=self.request.snapshot, rank=0)
        try:
            return self._membership.peer(self._writers[0]).contents(first)
        except Unreachable as error:  # It has left since it wrote that shard.
            self._lost, self._cause = {(self._writers[0], 0)}, str(error)
            self._assign([0])
            return self._membership.peer(self._writers[0]).contents(first)

    def _publish(self, receipts: list[m.Receipt]) -> None:
        checkpoint, claim, contents = self._checkpoint, self._membership.claim, self._contents()
        self._advance()
        logs.carry(claim.folder, checkpoint.attempt, contents.metrics)
        manifest = self._manifest(contents.manifest, receipts)
        checkpoints.commit(claim, checkpoint, manifest, self._check_wanted)
        status = self.state.checkpoint = checkpoint.status(manifest)
        if self._spec.checkpoint.enabled:
            took = f"{show_bytes(status.bytes)} in {show_seconds(manifest.timings.commit_seconds)}"
            message = f"Saved step {status.step}: {took}."
            self._on_event(Event.now(EventType.COMMIT, message, **status.plain()), status)
            policy = self._spec.checkpoint.model_copy(update={"keep_best": self._spec.keep_best})
            ranking = [score.step for score in best_first(manifest.loop.scores)]
            retention.prune(claim, checkpoint, policy, self._advance, ranking, manifest.loop.health.bad_steps)

    def _manifest(self, draft: Manifest, receipts: list[m.Receipt]) -> Manifest:
        notes, took = [each.note for each in receipts if each.note], time.monotonic() - self._began
        expected = sum(math.prod(info.shape) for info in draft.tensors.values())
        assert sum(note.items for note in notes) == expected, "the shards do not cover the state"
        blocked = max(note.blocked_seconds for note in notes)
        writes = [each.write_seconds for each in receipts]
        timings = SaveTimings(
            blocked_seconds=blocked + took if self.request.blocking else blocked,
            write_seconds=max(writes),
            commit_seconds=took,
            slowest_rank=writes.index(max(writes)),
        )
        shards = [Shard(name=shard_name(n.shard.rank, n.ranks), bytes=n.bytes, xxh3=n.xxh3) for n in notes]
        return draft.model_copy(update={"time": datetime.now(UTC), "timings": timings, "files": shards})

    def _clean_up(self, error: str) -> None:
        """Whoever touches a shard that is stuck may get stuck too, so it waits for every write to return."""
        self.give_up(error)
        self._advanced_at, since = None, time.monotonic()
        while any(each.running for each in self._ask(Peer.abandon, [*self._writers])):
            self.state.stuck |= time.monotonic() - since > seconds(self._spec.recovery.hang_timeout)
        # Each of two committers first tells of itself and then asks, so at least one learns of the other.
        self.is_removing = True
        is_shared = any(
            each.committing == self.request.snapshot for each in self._membership.survey().values()
        )
        self._advance()
        with suppress(OSError, Superseded):
            if not (is_shared or self.state.superseded or self._checkpoint.is_committed()):
                self._membership.claim.check()
                retention.remove(self._checkpoint)
