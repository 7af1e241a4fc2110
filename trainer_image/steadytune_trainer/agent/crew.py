"""This node's workers during one attempt: how they fare, and how they ended."""

import asyncio
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from steadytune.protocol import Outcome, WorkerReport
from steadytune.status import HOST_MEMORY_ADVICE, Failure, FailureKind
from steadytune_trainer import memory
from steadytune_trainer.agent.process import WorkerProcess
from steadytune_trainer.agent.stacks import main_line
from steadytune_trainer.wire import Assignment, Command, Heartbeat, Update


@dataclass
class Member:
    rank: int
    worker: WorkerProcess
    outcome: Outcome | None = None
    failed: bool = False
    stalled_at: Heartbeat | None = None
    """Kept, because a frozen worker moves on once it is woken for its stacks."""
    frozen: bool = False
    stacks: str = ""
    line: str | None = None
    waiting: bool = False
    gone: bool = False

    @property
    def place(self) -> Heartbeat:
        return self.stalled_at or self.worker.heartbeat


class Crew:
    def __init__(
        self,
        hang_seconds: float,
        on_update: Callable[[Update], None],
        on_change: Callable[[], None],
        keep_file: Callable[[str, str], None],
    ) -> None:
        """`keep_file` takes the name and text of a file for the attempt's folder."""
        self.members: list[Member] = []
        self.failure: Failure | None = None
        self.stalled = False
        self._hang_seconds = hang_seconds
        self._on_update, self._on_change, self._keep_file = on_update, on_change, keep_file
        self._halting = False
        self._oom_kills = memory.oom_kills()
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, worker: WorkerProcess, assignment: Assignment) -> None:
        member = Member(assignment.rank, worker)
        worker.advanced_at = time.monotonic()
        worker.send(Command(assignment=assignment))
        self.members.append(member)
        self._tasks.append(asyncio.create_task(self._follow(member)))

    @property
    def running(self) -> bool:
        return not all(member.gone for member in self.members)

    @property
    def outcome(self) -> Outcome | None:
        """A worker tells its outcome only when no rank has anything left to lose."""
        outcomes = [member.outcome for member in self.members]
        return outcomes[0] or (Outcome.STOPPED if Outcome.STOPPED in outcomes else None)

    def reports(self) -> list[WorkerReport]:
        return [
            WorkerReport(
                rank=member.rank,
                pid=member.worker.process.pid,
                phase=member.place.phase,
                step=member.place.step,
                ticks=member.place.ticks,
                idle_seconds=time.monotonic() - member.worker.advanced_at,
                frozen=member.frozen,
                line=member.line,
                waiting=member.waiting or member.outcome is not None,
            )
            for member in self.members
        ]

    def stop(self) -> None:
        for member in self.members:
            member.worker.send(Command(stop=True))

    def save(self) -> None:
        """Only the leader's worker decides when to save."""
        self.members[0].worker.send(Command(save=True))

    async def halt(self) -> None:
        if self._halting:
            return
        self._halting = True
        if self.stalled:
            for member in self.members:
                member.stalled_at = member.worker.heartbeat
            await asyncio.gather(*map(self._take_last_words, self.members))
        for member in self.members:
            member.worker.signal(signal.SIGKILL)

    async def check_for_stall(self) -> None:
        """Stacks are taken before the stall is reported, while every rank still stands where it hung."""
        for member in self.members:
            member.worker.look_for_progress()
        if self._halting or self.stalled == self._all_idle():
            return
        if not self.stalled:
            await asyncio.gather(*map(self._locate, self.members))
        if not self._halting:
            self.stalled = self._all_idle()
            self._on_change()

    def _all_idle(self) -> bool:
        return time.monotonic() - max(each.worker.advanced_at for each in self.members) >= self._hang_seconds

    async def _locate(self, member: Member) -> None:
        """This node may only be waiting for another that is busy, so it must do no harm."""
        member.frozen = time.monotonic() - member.worker.heard_at > max(self._hang_seconds / 2, 1)
        self._read_stacks(member, "" if member.frozen else await member.worker.ask_for_stacks())

    async def _take_last_words(self, member: Member) -> None:
        if member.line:
            await member.worker.ask_for_stacks(with_collectives=True)
        else:
            self._read_stacks(member, await member.worker.force_stacks())
        if member.stacks:
            self._keep_file(f"rank-{member.rank}.stacks.txt", member.stacks)

    def _read_stacks(self, member: Member, dump: str) -> None:
        member.stacks = dump
        member.line, member.waiting = main_line(dump)

    async def _follow(self, member: Member) -> None:
        async for update in member.worker.updates():
            self._on_update(update)
            if update.traceback:
                self._keep_file(f"rank-{member.rank}.traceback.txt", update.traceback)
            if update.failure:
                self._fail(member, update.failure)
            if update.outcome:
                member.outcome = update.outcome
                self._on_change()
        killed_by_us = self._halting and (self.stalled or member.worker.process.returncode == -signal.SIGKILL)
        if not (member.failed or member.outcome or killed_by_us):
            self._fail(member, self._explain_death(member))
        member.gone = True
        self._on_change()

    def _fail(self, member: Member, failure: Failure) -> None:
        member.failed = True
        if self.failure is None or self.failure.kind is FailureKind.NETWORK:
            self.failure = failure
        self._on_change()

    def _explain_death(self, member: Member) -> Failure:
        code = member.worker.process.returncode or 0
        kind, message = FailureKind.CRASH, f"The worker exited with status {code}."
        if code == -signal.SIGKILL and memory.oom_kills() > self._oom_kills:
            kind = FailureKind.OUT_OF_MEMORY
            message = f"The kernel killed the worker for lack of host memory. {HOST_MEMORY_ADVICE}"
        elif code < 0:
            message = f"The worker was killed by signal {-code} ({signal.strsignal(-code)})."
        if crash := "".join(member.worker.stacks().partition("Fatal Python error")[1:]):
            self._keep_file(f"rank-{member.rank}.traceback.txt", crash)
        beat = member.worker.heartbeat
        return Failure(
            kind=kind,
            message=message,
            time=datetime.now(UTC),
            rank=member.rank,
            phase=beat.phase,
            step=beat.step,
        )
