"""Runs one rank's copy, send and save on threads beside training, and keeps the ledger of them.

The state does not change from the end of one optimizer step to the start of the next. So `take` returns at
once, and a thread copies while the next forward and backward pass run. The agent does the rest. The ranks
share how far they are in each step's all-reduce, so a slow volume or peer stalls nobody.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from steadytune.protocol import WorkerPhase
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import Trouble
from steadytune.status.snapshots import Kept, SnapshotId
from steadytune.store.attempts import Superseded
from steadytune.units import seconds, show_seconds
from steadytune_trainer.checkpoint.agents import Agents
from steadytune_trainer.checkpoint.saving.policy import Policies
from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout
from steadytune_trainer.checkpoint.saving.taker import Take, Taker
from steadytune_trainer.runtime.context import CommonContext
from steadytune_trainer.runtime.wire import HEARTBEAT_SECONDS
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.ledger import Ledger, RankFlags

# A snapshot that the spec asks for waits for a send as short as this, so the replica does not fall behind.
BRIEF_SECONDS = 0.25
# One failed send is what any restart of a peer looks like.
FAILED_SENDS_TOLERATED = 2


class Transfers:
    def __init__(
        self,
        context: CommonContext,
        agents: Agents,
        ledger: Ledger,
        layouts: dict[int, ShardLayout],
        policies: Policies,
    ) -> None:
        """`layouts` has this rank's shard. Where every node has the state, also the replicas to take."""
        self.ledger, self.layout = ledger, layouts[context.group.rank]
        self.written: SnapshotId | None = None
        """The last that became a checkpoint while this attempt ran."""
        self.is_finite = True
        """Whether the state was, at the last snapshot."""
        self._context, self._link, self._agent, self._policies = context, context.link, agents.own, policies
        self._takes_replicas = len(layouts) > 1
        self._holders = [] if self._takes_replicas else agents.holders(ledger.tiers.replicas)[agents.node]
        self._taker = Taker(context, agents.own, layouts)
        self._take: Take | None = None
        self._takes: dict[SnapshotId, Take] = {}
        self._taking: Future[Take] | None = None
        self._sending: Future[m.Sent] | None = None
        self._writing: Future[CheckpointStatus | None] | None = None
        self._threads = {name: ThreadPoolExecutor(1, name) for name in ("take", "send", "save")}
        for thread in self._threads.values():
            thread.submit(int).result()  # To start one later, training would have to wait until it runs.
        self._send_seconds = self._sent_at = self._mapping_seconds = 0.0
        self._failed_sends = self._saves_begun = 0
        self._is_stuck = False
        self._inherited_ranks = agents.ranks_of(ledger.writing) if ledger.writing else 0
        if ledger.writing:
            self._begin_save(ledger.writing)

    def lay_out(self, layouts: dict[int, ShardLayout]) -> None:
        """For the snapshots from now on. None may be under way."""
        self._taker.close()
        self.layout = layouts[self._context.group.rank]
        self._taker = Taker(self._context, self._agent, layouts)

    def has_mapped_slot(self) -> bool:
        """Whether a snapshot could be taken now without waiting for a slot. It has the next one mapped."""
        return self._taker.slots.prepare(
            self.ledger.budget, busy=bool(self.ledger.taking or self.ledger.sending)
        )

    def take(
        self,
        contents: m.Contents,
        *,
        save: bool,
        must_keep: bool = False,
        waited_seconds: float = 0,
        blocking: bool = False,
    ) -> None:
        """Begins a snapshot. All ranks call this at the same step, and only when the ledger has room."""
        began, ledger, budget = time.monotonic(), self.ledger, self.ledger.budget
        snapshot = ledger.take(contents.manifest.step, save, must_keep)
        contents.must_save = ledger.saving
        self._link.save_requested &= not save
        take = self._take = Take(
            snapshot,
            budget,
            contents,
            save=self._begin_save(snapshot, blocking=blocking) if save else None,
            kept=ledger.tiers.keeps,
            with_replicas=self._takes_replicas and bool(ledger.tiers.replicas),
            blocked_seconds=waited_seconds,
        )
        if self.layout.device.type == "cuda":
            take.state_ready = torch.cuda.current_stream().record_event()
        self._takes = {each: self._takes[each] for each in ledger.needed & self._takes.keys()}
        self._takes[snapshot] = take
        self._taking = self._threads["take"].submit(self._taker.run, take)
        self._policies.snapshots.began(snapshot.step, began)
        take.blocked_seconds += time.monotonic() - began

    def write_must_save(self) -> None:
        """Begins to write the step that must be saved. All ranks call this when nothing is being written."""
        assert self.ledger.must_save
        self.ledger.writing = self.ledger.must_save
        self._begin_save(self.ledger.must_save, taken=True)

    def replicate(self) -> None:
        """Begins a send if there is a snapshot to send. All ranks call this at the same step."""
        budget = self.ledger.budget
        if self.ledger.sending is None and (snapshot := self.ledger.send()):
            shard = m.ShardId(snapshot=snapshot, rank=self._context.group.rank)
            taking = self._taking if self._take and self._take.snapshot == snapshot else None
            request = m.Send(shard=shard, nodes=self._holders, budget=budget)
            self._sending = self._threads["send"].submit(self._send, request, taking)
            self._policies.replicas.began(time.monotonic())

    def wait_for_copy(self) -> None:
        if (take := self._take) and not take.released.is_set():
            take.wanted_at = time.monotonic()
            self._link.enter(WorkerPhase.SAVING)
            while not take.released.wait(HEARTBEAT_SECONDS):
                if take.streaming:  # That has a deadline of its own, so it is no hang.
                    self._link.tick()

    def catch_up(self, patience: float) -> None:
        """Waits briefly before a snapshot that the spec asks for, but not for the volume or a slow network.

        `patience` is in seconds, for a send that holds the last slot.
        """
        if self._taking and self._take and not self._take.streaming:
            wait([self._taking])
        if self._sending and self._send_seconds < BRIEF_SECONDS:
            wait([self._sending], BRIEF_SECONDS)
        is_full = len(self.ledger.needed) >= self.ledger.tiers.slots
        if self._sending and is_full and self._send_seconds < 2 * patience:
            wait([self._sending], patience)

    def flags(self) -> RankFlags:
        writing = bool(self._writing and not self._writing.done())
        taken, sent, ledger = _result(self._taking), _result(self._sending), self.ledger
        if taken:
            self._mapping_seconds = taken.mapping_seconds
            lasting = max(0, taken.blocked_seconds - taken.mapping_seconds)
            self._policies.snapshots.taken(lasting, taken.cpu_seconds)
        if sent:
            self._policies.snapshots.sent(sent.cpu_seconds)
        return RankFlags(
            taking=bool(ledger.taking and not taken),
            missed=bool(taken and taken.missed),
            not_finite=bool(taken and taken.not_finite),
            sending=bool(ledger.sending and not sent),
            unsent=bool(sent and sent.error),
            writing=writing,
            written=bool(_result(self._writing)),
            stuck=self._is_stuck,
            short=bool((taken and taken.short) or (sent and sent.short)),
        )

    def learn(self, flags: RankFlags) -> None:
        """Takes the sum of all ranks' flags."""
        ledger = self.ledger
        taking, sending, writing, tiers = ledger.taking, ledger.sending, ledger.writing, ledger.tiers
        ledger.learn(flags)
        progress = self._link.heartbeat.progress
        assert progress
        if taking and not ledger.taking and self._taking:
            taken, self._taking = self._taking.result(), None
            self.is_finite = not flags.not_finite
            if ledger.whole == taking:
                progress.snapshot = Kept(snapshot=taking, time=taken.when, seconds=taken.seconds)
        if sending and not ledger.sending and self._sending:
            self._sending = None
            self._policies.replicas.ended()
            if ledger.replicated == sending:
                take = self._takes[sending]
                progress.replica = Kept(snapshot=sending, time=take.when, seconds=self._sent_at - take.began)
        if writing and not ledger.writing:
            self.written, self._writing = writing if flags.written else self.written, None
        if ledger.tiers != tiers:
            progress.snapshot = progress.snapshot if ledger.whole else None
            progress.replica = progress.replica if ledger.replicated else None
            message = (
                f"A node has less free memory than planned. {ledger.tiers.describe()} Raise "
                "spec.resources.limits.memory and requests.memory."
            )
            self._link.set_trouble(Trouble.MEMORY_TIER_DROPPED, message)

    def make_room(self) -> None:
        """Frees a slot for a snapshot that cannot be put off. All ranks must call it."""
        self.wait_until_taken()
        while self.ledger.sending and not self.ledger.has_room:
            self._share_flags(self._sending)
        if not self.ledger.has_room:
            self.ledger.make_room()

    def wait_until_taken(self) -> None:
        """All ranks must call it."""
        while self.ledger.taking:
            self._share_flags(self._taking)

    def wait_until_written(self, give_way: Callable[[], bool]) -> bool:
        """Returns False if the write is stuck, or if `give_way` holds on any rank. All ranks must call it."""
        while self.ledger.writing:
            self.replicate()
            flags, interrupted = self._share_flags(self._writing, give_way())
            if self.ledger.writing and (flags.stuck or interrupted):
                return False
        return True

    def _share_flags(self, awaited: "Future[Any] | None", asked: bool = False) -> tuple[RankFlags, bool]:
        """Returns the summed flags, and whether any rank has `asked`."""
        wait(filter(None, [awaited]), HEARTBEAT_SECONDS)
        sums = self._context.group.sum_by_name(asked=[asked], flags=self.flags())
        self.learn(flags := RankFlags(*sums["flags"]))
        if flags.writing or not flags.taking:  # Writes and sends have deadlines. A copy from a GPU may hang.
            self._link.tick()
        return flags, any(sums["asked"])

    def _send(self, request: m.Send, taking: "Future[Take] | None") -> m.Sent:
        """Has the agent send the shard. Without nodes to send to, the snapshot has made the replicas."""
        taken = taking.result() if taking else None
        if taken and (taken.missed or taken.replicas_missed):
            return m.Sent(error="It was not taken.")
        began = time.monotonic()
        sent = self._agent.send(request) if request.nodes else m.Sent()
        self._sent_at = time.monotonic()
        self._send_seconds = self._sent_at - began
        self._failed_sends = self._failed_sends + 1 if sent.error and not sent.short else 0
        message = (
            f"Rank {request.shard.rank} cannot send its snapshots to another node, so a lost node would cost "
            f"more steps. {sent.error} Check that the pods can reach each other's peer port."
        )
        is_failing = self._failed_sends > FAILED_SENDS_TOLERATED
        self._link.set_trouble(Trouble.REPLICA_FAILING, message if is_failing else None)
        return sent

    def _begin_save(self, snapshot: SnapshotId, *, blocking: bool = False, taken: bool = False) -> str:
        """Returns the save's name."""
        self._saves_begun += 1
        assignment, name = self._context.assignment, f"{self._context.assignment.attempt}-{self._saves_begun}"
        if self._context.group.is_leader:
            ranks = assignment.ranks if snapshot.attempt == assignment.attempt else self._inherited_ranks
            kept = self.ledger.tiers.keeps
            request = m.Save(
                save=name, snapshot=snapshot, ranks=ranks, blocking=blocking, kept=kept, taken=taken
            )
            self._writing = self._threads["save"].submit(self._follow_save, request)
        return name

    def _follow_save(self, request: m.Save) -> CheckpointStatus | None:
        """Returns when its slots are free again. The agent goes on with the save if this worker dies."""
        link, step, reported = self._link, request.snapshot.step, False
        link.show_save(step)
        state = m.SaveState()
        while not state.over:
            state = self._agent.save(request)
            if state.superseded:
                raise Superseded(state.superseded)
            if state.error and not reported:
                link.set_trouble(Trouble.SAVE_FAILING, state.error)
            self._is_stuck, reported = state.stuck, bool(state.error)
            link.show_save(None if state.over else step, state.fraction)
        if state.checkpoint:
            self._note_saved(state.checkpoint)
        elif request.taken and not state.error:  # The restart goes back to before that step.
            raise RuntimeError(f"Step {step} must be saved, and a shard of it is gone.")
        else:
            self._policies.saves.failed(time.monotonic())
        return state.checkpoint

    def _note_saved(self, checkpoint: CheckpointStatus) -> None:
        timings, timeout = checkpoint.timings, self._context.spec.recovery.stop_timeout
        lasting = max(0, timings.blocked_seconds - self._mapping_seconds)
        cost = timings.model_copy(update={"blocked_seconds": lasting})
        self._policies.saves.saved(time.monotonic() - timings.commit_seconds, cost)
        self._link.set_trouble(Trouble.SAVE_FAILING, None)
        self._link.set_trouble(Trouble.CHECKPOINT_DAMAGED, None)
        too_slow = (
            f"A save takes {show_seconds(timings.commit_seconds)}, so a warned stop would be cut off after "
            f"{timeout} and lose steps. Raise spec.recovery.stopTimeout, or remove it."
        )
        # With replicas, a drain needs no save.
        outlasts = not self.ledger.tiers.replicas and timeout and timings.commit_seconds > seconds(timeout)
        self._link.set_trouble(Trouble.SAVE_OUTLASTS_STOP, too_slow if outlasts else None)


def _result(future: "Future[Any] | None") -> Any:
    """None until it is there. An error, such as a takeover of the folder, reaches the main thread here."""
    return future.result() if future and future.done() else None
