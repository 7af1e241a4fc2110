"""Runs one rank's snapshots, replicas and saves beside training.

State does not change from the end of one optimizer step to the start of the next. So `take` returns at once,
and a thread copies while the next forward and backward pass run. The agent does the rest. The ranks share
how far they are in each step's all-reduce, so a slow volume or peer stalls nobody.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch

from steadytune.snapshots import Kept, SnapshotId
from steadytune.status import CheckpointStatus, Trouble
from steadytune.store.manifest import LoopState, Manifest
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.policy import SavePolicy, SnapshotPolicy
from steadytune_trainer.checkpoint.replicas import Replicas
from steadytune_trainer.checkpoint.saves import Saves
from steadytune_trainer.checkpoint.snapshot import ShardLayout
from steadytune_trainer.checkpoint.taker import Take, Taken, Taker
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import HEARTBEAT_SECONDS, Assignment
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.ledger import Ledger, News

# A snapshot that the spec asks for waits for a send as short as this, so the replica does not fall behind.
BRIEF_SECONDS = 0.25


class Checkpointer:
    def __init__(
        self,
        assignment: Assignment,
        agents: Agents,
        ledger: Ledger,
        layouts: dict[int, ShardLayout],
        hybrid: bool,
        draft: Manifest,
        policy: SavePolicy,
        pace: SnapshotPolicy,
        group: Group,
        link: Link,
    ) -> None:
        """`layouts` has this rank's shard, and with `hybrid` sharding those that it takes as replicas."""
        self.ledger, self.policy, self.pace = ledger, policy, pace
        self.written: SnapshotId | None = None
        """The last that became a checkpoint while this attempt ran."""
        self.is_finite = True
        """Whether the state was, at the last snapshot."""
        self.layout, self._hybrid = layouts[assignment.rank], hybrid
        self._assignment, self._draft, self._group, self._link = assignment, draft, group, link
        self._taker = Taker(assignment, agents.own, layouts, link)
        self._replicas = Replicas(agents.own, link)
        self._saves = Saves(agents.own, policy, assignment.launch.spec.recovery.stop_timeout, link)
        self._holders = agents.holders(ledger.tiers.replicas)[agents.node]
        self._take: Take | None = None
        self._takes: dict[SnapshotId, Take] = {}
        self._taking: Future[Taken] | None = None
        self._sending: Future[m.Sent] | None = None
        self._writing: Future[CheckpointStatus | None] | None = None
        self._threads = {name: ThreadPoolExecutor(1, name) for name in ("take", "send", "save")}
        for (
            thread
        ) in self._threads.values():  # To start one later, training would have to wait until it runs.
            thread.submit(int).result()
        self._saves_begun = 0
        self._inherited_ranks = agents.ranks_of(ledger.writing) if ledger.writing else 0
        if ledger.writing:
            self._begin_save(ledger.writing)

    def take(
        self,
        step: int,
        loop: LoopState,
        metrics: str,
        save: bool,
        must_keep: bool = False,
        waited_seconds: float = 0,
        blocking: bool = False,
    ) -> None:
        """All ranks call this at the same step, and only when the ledger has room."""
        began, ledger, budget = time.monotonic(), self.ledger, self.ledger.budget
        snapshot = ledger.take(step, save, must_keep)
        name = self._begin_save(snapshot, blocking) if save else None
        manifest = self._draft.model_copy(update={"step": step, "loop": loop})
        contents = partial(m.Contents, manifest=manifest, metrics=metrics, owed=ledger.saving)
        twins = self._hybrid and bool(ledger.tiers.replicas)
        take = self._take = Take(snapshot, budget, contents, name, ledger.tiers.keeps, twins, waited_seconds)
        if self.layout.device.type == "cuda":
            take.state_ready = torch.cuda.current_stream().record_event()
        self._takes = {each: self._takes[each] for each in ledger.needed & self._takes.keys()} | {
            snapshot: take
        }
        self._taking = self._threads["take"].submit(self._taker.run, take)
        self.pace.began(step, began)
        take.blocked_seconds += time.monotonic() - began

    def write_owed(self) -> None:
        """All ranks call this at the same step, when nothing is being written."""
        assert self.ledger.owed
        self.ledger.writing = self.ledger.owed
        self._begin_save(self.ledger.owed, taken=True)

    def replicate(self) -> None:
        """All ranks call this at the same step. It begins a send if one is due."""
        budget = self.ledger.budget
        if self.ledger.sending is None and (snapshot := self.ledger.send()):
            shard = m.ShardId(snapshot=snapshot, rank=self._assignment.rank)
            request = m.Send(shard=shard, nodes=[] if self._hybrid else self._holders, budget=budget)
            taking = self._taking if self._take and self._take.snapshot == snapshot else None
            self._sending = self._threads["send"].submit(self._replicas.send, request, taking)

    def wait_for_copy(self) -> None:
        """Call this before the state changes."""
        if (take := self._take) and not take.released.is_set():
            take.wanted_at = time.monotonic()
            self._link.enter("saving")
            while not take.released.wait(HEARTBEAT_SECONDS):
                if take.streaming:  # That has a deadline of its own, so it is no hang.
                    self._link.tick()

    def catch_up(self) -> None:
        """Before a snapshot that the spec asks for. It waits for neither the volume nor a slow network."""
        if self._taking and self._take and not self._take.streaming:
            wait([self._taking])
        if self._sending and self._replicas.seconds < BRIEF_SECONDS:
            wait([self._sending], BRIEF_SECONDS)

    def news(self) -> News:
        writing = bool(self._writing and not self._writing.done())
        taken, sent, ledger = _result(self._taking), _result(self._sending), self.ledger
        if taken:
            self.pace.taken(taken.blocked_seconds, taken.cpu_seconds)
        if sent:
            self.pace.sent(sent.cpu_seconds)
        return News(
            taking=bool(ledger.taking and not taken),
            missed=bool(taken and taken.missed),
            not_finite=bool(taken and taken.not_finite),
            sending=bool(ledger.sending and not sent),
            unsent=bool(sent and sent.error),
            writing=writing,
            written=bool(_result(self._writing)),
            stuck=self._saves.stuck,
            short=bool((taken and taken.short) or (sent and sent.short)),
        )

    def learn(self, news: News) -> None:
        """Takes the sum of all ranks' news."""
        ledger = self.ledger
        taking, sending, writing, tiers = ledger.taking, ledger.sending, ledger.writing, ledger.tiers
        ledger.learn(news)
        progress = self._link.heartbeat.progress
        assert progress
        if taking and not ledger.taking and self._taking:
            taken, self._taking = self._taking.result(), None
            self.is_finite = not news.not_finite
            if ledger.whole == taking:
                progress.snapshot = Kept(
                    snapshot=taking, time=self._takes[taking].when, seconds=taken.seconds
                )
        if sending and not ledger.sending and self._sending:
            self._sending = None
            if ledger.replicated == sending:
                take = self._takes[sending]
                progress.replica = Kept(
                    snapshot=sending, time=take.when, seconds=self._replicas.ended_at - take.began
                )
        if writing and not ledger.writing:
            self.written, self._writing = writing if news.written else self.written, None
        if ledger.tiers != tiers:
            progress.snapshot = progress.snapshot if ledger.whole else None
            progress.replica = progress.replica if ledger.replicated else None
            message = (
                f"A node has less free memory than planned. {ledger.tiers.describe()} Raise "
                "spec.resources.limits.memory and requests.memory."
            )
            self._link.set_trouble(Trouble.MEMORY_TIER_DROPPED, message)

    def make_room(self) -> None:
        """Collective. For a snapshot that cannot be put off."""
        self.wait_until_taken()
        while self.ledger.sending and not self.ledger.has_room:
            self._share_news(self._sending)
        if not self.ledger.has_room:
            self.ledger.make_room()

    def wait_until_taken(self) -> None:
        """Collective."""
        while self.ledger.taking:
            self._share_news(self._taking)

    def wait_until_written(self, give_way: Callable[[], bool]) -> bool:
        """Collective. False if the write is stuck, or if `give_way` holds on any rank."""
        while self.ledger.writing:
            self.replicate()
            news, interrupted = self._share_news(self._writing, give_way())
            if self.ledger.writing and (news.stuck or interrupted):
                return False
        return True

    def _share_news(self, awaited: "Future[Any] | None", flag: bool = False) -> tuple[News, bool]:
        wait(filter(None, [awaited]), HEARTBEAT_SECONDS)
        flagged, *flags = self._group.sum(flag, *self.news())
        self.learn(news := News(*flags))
        if news.writing or not news.taking:  # Writes and sends have deadlines. A copy from a GPU may hang.
            self._link.tick()
        return news, flagged > 0

    def _begin_save(self, snapshot: SnapshotId, blocking: bool = False, taken: bool = False) -> str:
        self._saves_begun += 1
        is_own = snapshot.attempt == self._assignment.attempt
        ranks = self._assignment.ranks if is_own else self._inherited_ranks
        name, tiers = f"{self._assignment.attempt}-{self._saves_begun}", self.ledger.tiers
        if self._group.is_leader:
            request = m.Save(
                save=name, snapshot=snapshot, ranks=ranks, blocking=blocking, kept=tiers.keeps, taken=taken
            )
            self._writing = self._threads["save"].submit(self._saves.follow, request, not tiers.replicas)
        return name


def _result(future: "Future[Any] | None") -> Any:
    """None until it is there. An error, such as a takeover of the folder, reaches the main thread here."""
    return future.result() if future and future.done() else None
