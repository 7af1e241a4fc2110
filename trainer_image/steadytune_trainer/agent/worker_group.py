"""This node's workers during one attempt: how they fare, and how they ended."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import UTC, datetime

from steadytune.protocol import Collective, Outcome, WorkerPhase, WorkerReport
from steadytune.recovery.causes import distance
from steadytune.status.job import Failure, FailureKind
from steadytune_trainer.agent.clues import explain_death, last_entered, main_line
from steadytune_trainer.agent.gpus import Gpus
from steadytune_trainer.agent.process import WorkerProcess
from steadytune_trainer.runtime import memory
from steadytune_trainer.runtime.gpu_errors import HARDWARE_ADVICE
from steadytune_trainer.runtime.wire import Assignment, Command, Heartbeat, Update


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
    trace: str = ""
    collectives: list[Collective] = field(default_factory=list)
    gone: bool = False

    @property
    def place(self) -> Heartbeat:
        return self.stalled_at or self.worker.heartbeat

    def read_stacks(self, dump: str) -> None:
        self.stacks = dump
        self.line, self.waiting = main_line(dump)


class WorkerGroup:
    def __init__(
        self,
        hang_seconds: float,
        gpus: Gpus,
        on_update: Callable[[Update], None],
        on_change: Callable[[], None],
        keep_file: Callable[[str, str], None],
        background: Callable[[Coroutine[None, None, None]], None],
        *,
        runs_script: bool,
    ) -> None:
        """`keep_file` takes the name and text of a file for the attempt's folder."""
        self.members: list[Member] = []
        self.failure: Failure | None = None
        self.stalled = False
        self._hang_seconds, self._gpus = hang_seconds, gpus
        self._on_update, self._on_change, self._keep_file = on_update, on_change, keep_file
        self._halting, self._runs_script = False, runs_script
        self._oom_kills = memory.oom_kills()
        self._background = background

    def add(self, worker: WorkerProcess, assignment: Assignment) -> None:
        member = Member(assignment.rank, worker)
        worker.advanced_at = time.monotonic()
        worker.send(Command(assignment=assignment))
        self.members.append(member)
        self._background(self._follow(member))

    @property
    def running(self) -> bool:
        return not all(member.gone for member in self.members)

    @property
    def outcome(self) -> Outcome | None:
        """A trainer tells its outcome only when no rank has anything left to lose. A script's is its own."""
        outcomes = [member.outcome for member in self.members]
        if self._runs_script:
            if None in outcomes:
                return None
            return Outcome.STOPPED if Outcome.STOPPED in outcomes else Outcome.FINISHED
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
                collectives=member.collectives if self.stalled else [],
            )
            for member in self.members
            if not (self._runs_script and member.outcome)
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
        self.kill()

    def kill(self) -> None:
        for member in self.members:
            member.worker.signal(signal.SIGKILL)
            if self._runs_script:
                self._background(member.worker.kill_descendants())

    def close(self) -> None:
        self.kill()
        for member in self.members:
            member.worker.close()

    async def check_gpus(self) -> None:
        await asyncio.gather(*(self._check_gpu(member) for member in self.members if not member.gone))

    async def _check_gpu(self, member: Member) -> None:
        if (uuid := member.worker.heartbeat.gpu) and (fault := await self._gpus.fault(uuid)):
            self._fail(member, _failure_of(member, FailureKind.HARDWARE, f"{fault} {HARDWARE_ADVICE}"))

    async def check_for_stall(self) -> None:
        """Stacks are taken before the stall is reported, while every rank still stands where it hung."""
        for member in self.members:
            member.worker.look_for_progress()
        if self._halting or self.stalled == self._all_idle():
            return
        if not self.stalled:
            await asyncio.gather(*(self._locate(each) for each in self.members if not each.gone))
        if not self._halting:
            self.stalled = self._all_idle()
            self._on_change()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - max(each.worker.advanced_at for each in self.members)

    def _all_idle(self) -> bool:
        return self.idle_seconds >= self._hang_seconds

    async def _locate(self, member: Member) -> None:
        """This node may only be waiting for another that is busy, so it must do no harm."""
        member.frozen = time.monotonic() - member.worker.heard_at > max(self._hang_seconds / 2, 1)
        stacks, member.trace = ("", "") if member.frozen else await member.worker.ask_where_it_stands()
        member.read_stacks(stacks)
        member.collectives = last_entered(member.trace) if member.trace else []

    async def _take_last_words(self, member: Member) -> None:
        if not member.line:
            member.read_stacks(await member.worker.force_stacks())
        if member.stacks:
            self._keep_file(f"rank-{member.rank}.stacks.txt", member.stacks)
        if member.trace:
            self._keep_file(f"rank-{member.rank}.collectives.json", member.trace)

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
        if self._runs_script and not (member.failed or member.outcome):
            member.outcome = _outcome_of_script(member.worker)
        if not (member.failed or member.outcome or killed_by_us):
            self._fail(member, self._explain_death(member))
        # Before the attempt can end, as a bad GPU may be behind whatever this or another rank has reported.
        await self._check_gpu(member)
        member.gone = True
        self._on_change()

    def _fail(self, member: Member, failure: Failure) -> None:
        member.failed = True
        if failure.kind is FailureKind.OUT_OF_MEMORY and (smaller := member.worker.heartbeat.smaller_passes):
            failure = failure.model_copy(update={"retry_with": smaller, "repeatable": False})
        if self.failure is None or distance(failure) < distance(self.failure):
            self.failure = failure
            self._on_change()

    def _explain_death(self, member: Member) -> Failure:
        worker, out_of_memory = member.worker, memory.oom_kills() > self._oom_kills
        code, output = worker.process.returncode or 0, worker.output.tail()
        if crash := "".join(worker.stacks().partition("Fatal Python error")[1:]):
            self._keep_file(f"rank-{member.rank}.traceback.txt", f"{output}\n{crash}".lstrip())
        return _failure_of(member, *explain_death(code, out_of_memory, output))


def _outcome_of_script(worker: WorkerProcess) -> Outcome | None:
    if worker.heartbeat.terminating:
        return Outcome.STOPPED
    return Outcome.FINISHED if worker.process.returncode == 0 else None


def _failure_of(member: Member, kind: FailureKind, message: str) -> Failure:
    beat = member.worker.heartbeat
    step = None if beat.phase is WorkerPhase.RUNNING and not beat.step else beat.step
    return Failure(
        kind=kind, message=message, time=datetime.now(UTC), rank=member.rank, phase=beat.phase, step=step
    )
