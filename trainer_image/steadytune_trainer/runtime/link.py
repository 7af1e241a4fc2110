"""What a worker tells its agent: where it is, that it advances, and what has happened."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from steadytune.events import Event, EventType
from steadytune.protocol import Outcome, Progress, WorkerPhase
from steadytune.status.job import Failure, Trouble
from steadytune_trainer.runtime.clock import Clock
from steadytune_trainer.runtime.wire import HEARTBEAT_SECONDS, Heartbeat, Update


class Stop:
    """A request to stop. It ends the worker at once, unless that would lose steps."""

    def __init__(self, end: Callable[[], None]) -> None:
        self.requested = False
        self.end = end
        """Ends the worker. It is called again and again for as long as that lives."""
        self._work_at_stake, self._lock = False, threading.RLock()

    def request(self) -> None:
        """Safe in a signal handler."""
        self.requested = True

    def set_work_at_stake(self, at_stake: bool) -> None:
        """While it is, a stop waits for the training loop's save."""
        with self._lock:
            self.exit_if_free()
            self._work_at_stake = at_stake

    def exit_if_free(self) -> None:
        with self._lock:
            if self.requested and not self._work_at_stake:
                self.end()


class Link:
    def __init__(self, deliver: Callable[[Update], None]) -> None:
        self.heartbeat = Heartbeat(activity="Starting the workers.")
        self.clock, self.stop = Clock(), Stop(self._exit)
        self.save_requested = False
        self.dump_collectives: Callable[[], str] | None = None
        self._deliver, self._sending, self._pid = deliver, threading.RLock(), os.getpid()

    def is_in_worker(self) -> bool:
        """False in a process that a script has forked."""
        return os.getpid() == self._pid

    def send(self, **news: Any) -> None:
        """The heartbeat, with any other fields of an `Update`."""
        with self._sending:
            self._deliver(Update(heartbeat=self.heartbeat, **news))

    def enter(self, phase: WorkerPhase, activity: str | None = None, step: int | None = None) -> None:
        """Sent at once, so that the agent knows where a worker was when it died."""
        with self._sending:
            beat = self.heartbeat
            if step is not None:
                beat.step, beat.ticks = step, 0
            beat.phase, beat.activity = phase, activity or beat.activity
            self.tick()
            self.send()

    def show_progress(self, phase: WorkerPhase, activity: str) -> Callable[[float], None]:
        """A callback for long work, which takes the share that is done."""

        def show(done: float) -> None:
            self.heartbeat.activity = f"{activity}: {done:.0%}."
            self.tick()

        self.enter(phase, f"{activity}.")
        return show

    def show_save(self, step: int | None, fraction: float = 0) -> None:
        if progress := self.heartbeat.progress:
            progress.saving_step, progress.saved_fraction = step, fraction

    def tick(self) -> None:
        """A sign of progress. Without any for `recovery.hangTimeout`, the attempt counts as hung."""
        self.heartbeat.ticks += 1
        self.clock.settle()

    def pause(self, seconds: float) -> None:
        """A wait on purpose, which is no hang."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(min(seconds, HEARTBEAT_SECONDS))
            self.tick()

    def set_trouble(self, trouble: Trouble, message: str | None) -> None:
        with self._sending:
            if message:
                self.heartbeat.troubles[trouble] = message
            else:
                self.heartbeat.troubles.pop(trouble, None)

    def event(self, type_: EventType, message: str, **details: Any) -> None:
        self.send(event=Event.now(type_, message, **details))

    def warn(self, message: str, **details: Any) -> None:
        self.event(EventType.WARNING, message, **details)

    def begin_training(self, progress: Progress) -> None:
        self.stop.set_work_at_stake(True)
        self.show(progress)

    def show(self, progress: Progress) -> None:
        """From now on `progress`, which the caller keeps up to date, is part of each heartbeat."""
        progress.time, self.heartbeat.progress = self.clock.split, progress

    def conclude(self, outcome: Outcome) -> None:
        self.send(outcome=outcome)

    def await_halt(self) -> None:
        """Exiting would break the peers' connections, and bury the first cause under their errors."""
        threading.Event().wait()

    def _exit(self) -> None:
        self.conclude(Outcome.STOPPED)
        os._exit(0)

    def fail(self, failure: Failure, traceback: str | None) -> None:
        self.send(failure=failure, traceback=traceback and traceback.encode(errors="replace").decode())
