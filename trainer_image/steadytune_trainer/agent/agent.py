"""The agent's state: it takes orders in sequence and keeps a report of where that has led."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.events import Event, EventType
from steadytune.protocol import (
    PROTOCOL,
    Action,
    AgentConfig,
    Launch,
    Order,
    Outcome,
    Report,
    WorkerPhase,
    position,
)
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import Failure, FailureKind, Trouble
from steadytune.store import files
from steadytune.text import printable
from steadytune.units import seconds
from steadytune_trainer.agent.folder_watch import FolderWatch
from steadytune_trainer.agent.gpus import Gpus
from steadytune_trainer.agent.journal import Journal
from steadytune_trainer.agent.memory import MemoryTiers
from steadytune_trainer.agent.standby import Standby
from steadytune_trainer.agent.trackers import Trackers
from steadytune_trainer.agent.volume import Volume
from steadytune_trainer.agent.worker_group import WorkerGroup
from steadytune_trainer.runtime.wire import Assignment, Heartbeat, Update
from steadytune_trainer.tracking.protocol import RunEnding

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# A node that leaves may have half a minute in all, so it waits only so long for workers that lack a peer.
STRANDED_SECONDS = 5


class Agent:
    def __init__(self, config: AgentConfig, peer_socket: socket.socket) -> None:
        self.config = config
        self.index = config.index
        self.version = 0
        self.changed = asyncio.Event()
        self.exit_status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self.volume = Volume(config)
        self.trackers = Trackers(config, self._note, self._announce)
        self.memory = MemoryTiers(config, peer_socket, self._note, self._announce, self._background)
        self._folder = FolderWatch(self.volume, lambda: self.index == 0, self._announce)
        self._standby = Standby(config, self._announce)
        self._journal, self._gpus = Journal(self.volume), Gpus()
        self._leaving = self._departs = self._keeps_checkpoints = False
        self._attempt, self._action = 0, Action.REST
        self._group: WorkerGroup | None = None
        self._unstarted: Failure | Outcome | None = None
        """How the attempt ended, if that was before it had workers."""
        for work in (self._standby.fill(), self._standby.listen(), self._folder.run(), self._watch_group()):
            self._background(work)

    def report(self) -> Report:
        group, unstarted = self._group, self._unstarted
        beats = [member.worker.heartbeat for member in group.members] if group else [Heartbeat()]
        running = group.running if group else self._action is Action.RUN and unstarted is None
        only_trackers = self.trackers.finishing and not running
        troubles = {name: text for beat in beats for name, text in beat.troubles.items()}
        troubles |= self.trackers.troubles
        if (flush := self.memory.flush) and flush.error:
            troubles[Trouble.SAVE_FAILING] = flush.error
        elif flush and flush.over:
            troubles.pop(Trouble.SAVE_FAILING, None)
        return Report(
            protocol=PROTOCOL,
            version=self.version,
            store_port=self.memory.port,
            folder=self._folder.report,
            leaving=self._leaving,
            attempt=self._attempt,
            action=self._action,
            running=running or only_trackers,
            stalled=bool(group and group.stalled),
            outcome=group.outcome if group else unstarted if isinstance(unstarted, Outcome) else None,
            failure=group.failure if group else unstarted if isinstance(unstarted, Failure) else None,
            workers=group.reports() if group else [],
            activity="Waiting for the trackers." if only_trackers else beats[0].activity,
            progress=beats[0].progress,
            troubles=troubles,
            commits=list(self._journal.commits),
            saves=self._journal.saves,
            notes=list(self._journal.notes),
            save_request=self._journal.save_request,
            holdings=self.memory.holdings,
            flush=self.memory.flush,
            warm=self._standby.is_warm,
        )

    def obey(self, order: Order) -> None:
        if order.save and order.attempt == self._attempt:
            self._save(order.save)
        if order.flush and order.attempt >= self._attempt:
            self.memory.begin_flush(order.flush)
        if position(order.attempt, order.action) <= position(self._attempt, self._action):
            return
        if order.attempt != self._attempt:
            self._dismiss_group()
        self._attempt, self._action = order.attempt, order.action
        if order.last_failure:
            self._journal.add_failure(order.last_failure)
        if order.finished and self.index == 0:
            self._tell_script_finished()
        if order.action is Action.RUN and order.launch and not self._leaving:
            self.index = self.index if order.index is None else order.index
            self.memory.begin_attempt(order.attempt, self.index, order.launch.spec)
            self._background(self._run(order, order.launch))
        elif order.action in (Action.RUN, Action.STOP):
            self._stop()
        elif self._group:
            self._background(self._group.halt())
        if order.action is Action.EXIT:
            self.trackers.end(RunEnding.FAILED)  # Unless they have been told that it finished.
            self.exit(0)
        self._announce()

    def leave(self) -> None:
        """On SIGTERM: the workers save first, whether or not a driver is there to say so."""
        log.info("Asked to terminate; the workers will save and stop.")
        self._leaving = True
        self.memory.node.membership.leaving = True
        if self._action is Action.RUN:
            self._stop()
        self._announce()

    def kill_workers(self) -> None:
        if self._group:
            self._group.kill()
        self._standby.kill()

    def _stop(self) -> None:
        if self._group:
            self._group.stop()
        elif self._unstarted is None:
            self._unstarted = Outcome.STOPPED

    def _tell_script_finished(self) -> None:
        progress = self.report().progress
        step = progress.step if progress else 0
        message = f"Every rank of the script succeeded{f', at step {step}' if step else ''}."
        self._note(Event.now(EventType.FINISH, message, step=step))
        self.trackers.end(RunEnding.FINISHED)

    def _save(self, value: str) -> None:
        progress = self.report().progress
        if self._group and progress and self._journal.add_save_request(value, progress.step):
            self._group.save()
            self._announce()

    def _dismiss_group(self) -> None:
        if self._group:
            self._group.close()
        self._group = self._unstarted = None
        self.memory.node.end_attempt()
        self._journal.begin_attempt()

    async def _run(self, order: Order, launch: Launch) -> None:
        hang_seconds = seconds(launch.spec.recovery.hang_timeout)
        self._keeps_checkpoints = launch.spec.checkpoint.enabled
        failure = await self._claim(order, launch, hang_seconds) if self.index == 0 else None
        await self._standby.fill()
        if (self._attempt, self._action, self._unstarted) != (order.attempt, Action.RUN, None):
            return
        if failure:
            self._unstarted = failure
        else:
            keep_file = partial(self._keep_file, order.attempt)
            self._gpus.forget_faults()
            self._group = WorkerGroup(
                hang_seconds,
                self._gpus,
                self._hear,
                self._announce,
                keep_file,
                self._background,
                runs_script=bool(self.config.script),
            )
            for place in range(self.config.workers):
                self._group.add(self._standby.take(), self._assignment(order, launch, place))
        self._announce()

    async def _claim(self, order: Order, launch: Launch, hang_seconds: float) -> Failure | None:
        fail = partial(Failure, time=datetime.now(UTC), rank=0, phase=WorkerPhase.PREPARING)
        heard = max(launch.saves, self._journal.saves, key=lambda each: each.count)
        try:
            self._journal.saves = await asyncio.wait_for(
                asyncio.to_thread(self.volume.begin, order.attempt, launch.spec, heard), hang_seconds
            )
        except BadInput as error:
            return fail(kind=FailureKind.BAD_INPUT, message=str(error))
        except TimeoutError:
            return fail(kind=FailureKind.STORAGE, message="The volume did not answer within hangTimeout.")
        except OSError as error:
            return fail(kind=FailureKind.STORAGE, message=files.explain(error))
        if order.last_failure:
            self.volume.log_failure(order.last_failure)
        for repair in self.volume.repairs:
            self._note(Event.now(EventType.WARNING, repair))
        self.trackers.begin(order.attempt, launch.spec)
        return None

    def _assignment(self, order: Order, launch: Launch, place: int) -> Assignment:
        config = self.config
        rank, ranks = self.index * config.workers + place, launch.spec.nodes * config.workers
        one_host = not config.in_pod
        return Assignment(
            attempt=order.attempt,
            launch=launch,
            root=Path(config.root),
            run_folder=Path(config.run_folder),
            rank=rank,
            ranks=ranks,
            rank_on_host=rank if one_host else place,
            ranks_on_host=ranks if one_host else config.workers,
            agent_pid=os.getpid(),
            peer_port=self.memory.port,
            peer_secret=self.memory.node.membership.secret,
            in_pod=config.in_pod,
            history=self.volume.history,
        )

    def _hear(self, update: Update) -> None:
        if update.traceback:
            log.info("%s", printable(update.traceback, lines=True))
        if update.event is None:
            return
        if update.event.type == EventType.START:
            if self._keeps_checkpoints and (update.checkpoint or not update.origin):
                self._folder.set_newest(update.checkpoint)
            self.trackers.follow(update.origin)
        self._note(update.event)

    def _note(self, event: Event, commit: CheckpointStatus | None = None) -> None:
        if commit:
            self._folder.set_newest(commit)
        self._journal.add(event, commit)
        self._announce()

    def _keep_file(self, attempt: int, name: str, text: str) -> None:
        self._background(asyncio.to_thread(self.volume.keep_file, attempt, name, text))

    async def _watch_group(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if (group := self._group) is None:
                continue
            await asyncio.gather(group.check_gpus(), group.check_for_stall())
            if self._leaving and group.running and await self._is_stranded(group):
                log.info("The workers cannot finish their step, so the last snapshot is saved.")
                await group.halt()
            report = self.report()
            # Imports are heavy, so a worker that could not fork is followed only after the first step.
            has_begun = report.progress and (report.progress.loss is not None or self.config.script)
            if has_begun and report.outcome is None:
                await self._standby.fill()
            if self.index == 0:
                self._journal.tell_progress(report)

    async def _is_stranded(self, group: WorkerGroup) -> bool:
        """No driver may be left to halt workers that wait in a collective for a dead or hung peer."""
        if group.outcome or group.idle_seconds < STRANDED_SECONDS:
            return False
        if group.stalled:
            return True
        return await self.memory.has_silent_peer() and group.idle_seconds >= STRANDED_SECONDS

    def _announce(self) -> None:
        report = self.report()
        if report.outcome is Outcome.FINISHED and not self.config.script:
            self.trackers.end(RunEnding.FINISHED)
        if report.failure and report.failure.kind is FailureKind.STORAGE:
            self._folder.doubt(self._attempt)
        self.version += 1
        self.changed.set()
        self.changed = asyncio.Event()
        if not (self._group.running if self._group else report.running):
            self.memory.node.end_attempt()
        if self._leaving and not self._departs and (not report.running or report.outcome or report.failure):
            self._departs = True
            self._background(self._depart())

    async def _depart(self) -> None:
        any_peer_stays = await self.memory.secure()
        self.volume.is_last = self.config.in_pod and not any_peer_stays  # A local driver holds it on.
        self.exit(128 + signal.SIGTERM)

    def exit(self, status: int) -> None:
        if not self.exit_status.done():
            self.exit_status.set_result(status)

    def _background(self, work: Coroutine[None, None, None]) -> None:
        """A bug in any task ends the agent, so that its pod is replaced rather than left half alive."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                log.error("The agent failed.", exc_info=task.exception())
                self.exit(1)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
