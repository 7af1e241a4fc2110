"""A worker's line to its agent: heartbeats and events go out, an assignment and a stop come in."""

import faulthandler
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from steadytune.protocol import Event, Outcome, Progress
from steadytune.status import CheckpointStatus, Failure, TimeSplit, Trouble
from steadytune_trainer.wire import HEARTBEAT_SECONDS, Assignment, Command, Heartbeat, Update


class Link:
    def __init__(self, channel: socket.socket, stacks_descriptor: int) -> None:
        self.heartbeat = Heartbeat(activity="Starting the workers.")
        self.stop_requested = self.save_requested = False
        self.dump_collectives: Callable[[], str] | None = None
        self._stacks_descriptor = stacks_descriptor
        self.time = TimeSplit()
        self._charging: str | None = None
        self._charged_at = time.monotonic()
        self._channel = channel
        self._sending = threading.RLock()
        self._work_at_stake = False
        self._assigned = False
        self._assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="link", daemon=True).start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def wait_for_assignment(self) -> Assignment:
        return self._assignments.get()

    def enter(self, phase: str, activity: str | None = None, step: int | None = None) -> None:
        """Sent at once, so that the agent knows where a worker was when it died."""
        with self._sending:
            beat = self.heartbeat
            if step is not None:
                beat.step, beat.ticks = step, 0
            beat.phase, beat.activity = phase, activity or beat.activity
            self.tick()
            self._send()

    def show_progress(self, phase: str, activity: str) -> Callable[[float], None]:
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
        self.charge(self._charging)

    def pause(self, seconds: float) -> None:
        """A wait on purpose, which is no hang."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(min(seconds, HEARTBEAT_SECONDS))
            self.tick()

    def charge(self, part: str | None) -> None:
        """From now on, time goes to this part of the split. Only time that ends in progress is charged."""
        now = time.monotonic()
        if self._charging:
            field = f"{self._charging}_seconds"
            setattr(self.time, field, getattr(self.time, field) + now - self._charged_at)
        self._charging, self._charged_at = part, now

    @contextmanager
    def charging(self, part: str) -> Iterator[None]:
        before = self._charging
        self.charge(part)
        yield
        self.charge(before)

    def set_trouble(self, trouble: Trouble, message: str | None) -> None:
        with self._sending:
            if message:
                self.heartbeat.troubles[trouble] = message
            else:
                self.heartbeat.troubles.pop(trouble, None)

    def event(
        self, type_: str, message: str, checkpoint: CheckpointStatus | None = None, **details: Any
    ) -> None:
        event = Event(time=time.time(), type=type_, message=message, details=details)
        self._send(event=event, checkpoint=checkpoint)

    def conclude(self, outcome: Outcome) -> None:
        self._send(outcome=outcome)

    def fail(self, failure: Failure, traceback: str | None) -> None:
        self._send(failure=failure, traceback=traceback and traceback.encode(errors="replace").decode())

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self.stop_requested = True

    def begin_training(self, progress: Progress) -> None:
        """From now on `progress`, which the caller keeps up to date, is part of each heartbeat."""
        self.set_work_at_stake(True)
        progress.time, self.heartbeat.progress = self.time, progress

    def set_work_at_stake(self, at_stake: bool) -> None:
        """While it is, a stop waits for the training loop's save. Otherwise it ends the process at once."""
        with self._sending:
            self._stop_if_free()
            self._work_at_stake = at_stake

    def _stop_if_free(self) -> None:
        with self._sending:
            if self.stop_requested and not self._work_at_stake:
                self.conclude(Outcome.STOPPED)
                os._exit(0)

    def _send(self, **news: Any) -> None:
        with self._sending, suppress(ConnectionError):
            update = Update(heartbeat=self.heartbeat, **news)
            self._channel.sendall(update.model_dump_json(exclude_none=True).encode() + b"\n")

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._stop_if_free()
            # Nobody reads a standby worker's socket, and it would fill.
            if self._assigned:
                self._send()

    def _send_collectives(self) -> None:
        self._send(collectives=self.dump_collectives() if self.dump_collectives else "")

    def _listen(self) -> None:
        with suppress(ConnectionError):
            for line in self._channel.makefile("rb"):
                command = Command.model_validate_json(line)
                if command.assignment:
                    self._assigned = True
                    self._assignments.put(command.assignment)
                self.save_requested |= command.save
                if command.stop:
                    self.request_stop()
                    self._stop_if_free()
                if command.dump_collectives:  # It asks the GPU's driver, which may block.
                    threading.Thread(target=self._send_collectives, name="trace", daemon=True).start()
                if command.dump_stacks:
                    faulthandler.dump_traceback(self._stacks_descriptor)
        os._exit(1)  # The agent is dead, and nobody else would end this process.
