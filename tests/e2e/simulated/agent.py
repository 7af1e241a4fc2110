"""An agent with no workers, behind the real agent's HTTP server."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace

from steadytune.protocol import (
    RECENT,
    Action,
    FolderReport,
    Outcome,
    Progress,
    Report,
    WorkerReport,
    position,
)
from steadytune.status.checkpoints import CheckpointStatus, SaveTimings
from steadytune.status.job import Failure, FailureKind, SaveRequest, TimeSplit

SAVE_SECONDS = 10


class SimulatedAgent:
    """Takes ten steps a second. A leader saves as often as the automatic interval ever does."""

    def __init__(self, config):
        self.config, self.changed = config, asyncio.Event()
        self.state = Report(store_port=1, folder=FolderReport())
        self.state.warm = True
        first = config.index * config.workers
        self.state.workers = [WorkerReport(rank=first + place, pid=1) for place in range(config.workers)]
        self.exit_code = asyncio.get_running_loop().create_future()
        self.memory = SimpleNamespace(trust=lambda token: None)
        self.orders = []
        """Those that it took, each with the monotonic time."""
        self.saves_asked = self.false_answers = 0
        self._false_answer = None
        self._began = 0.0
        self._saving = None

    @property
    def version(self):
        return self.state.version

    def report(self):
        if self._false_answer:
            self.false_answers += 1
            return SimpleNamespace(model_dump_json=lambda: self._false_answer)
        return self._advance()

    def answer_with(self, text):
        """From now on, in place of a report."""
        self._false_answer = text
        self.announce()

    def _advance(self):
        state = self.state
        if state.running and not (state.failure or state.outcome):
            spent = time.monotonic() - self._began
            state.progress.step = step = state.progress.first_step + int(10 * spent)
            state.progress.loss, state.progress.time = 1 / (1 + step), TimeSplit(training_seconds=spent)
        return state

    def obey(self, order):
        state = self.state
        if order.save:
            self.saves_asked += 1
            state.save_request = SaveRequest(value=order.save, step=self._commit())
        if position(order.attempt, order.action) <= position(state.attempt, state.action):
            return
        self.orders.append((order, time.monotonic()))
        state.attempt, state.action = order.attempt, order.action
        if order.action is Action.RUN:
            self._run(order.launch, order.index)
        elif order.action is Action.STOP:
            self._stop()
        else:
            state.running = False
        if order.action is Action.EXIT:
            self._exit(0)
        self.announce()

    def fail(self):
        """With a kind of failure that no node is blamed for, so that the restart is in place."""
        self.state.failure = Failure(
            kind=FailureKind.OUT_OF_MEMORY, message="Simulated.", time=datetime.now(UTC)
        )
        self.announce()

    def finish(self):
        self.state.outcome = Outcome.FINISHED
        self.announce()

    def leave(self):
        self.state.leaving = True
        self._stop()
        self.announce()
        self._exit(143)

    def announce(self):
        self.state.version += 1
        self.changed.set()
        self.changed = asyncio.Event()

    def _run(self, launch, index):
        state, step = self.state, launch.checkpoint.step if launch.checkpoint else 0
        state.running, state.failure, state.outcome, state.commits = True, None, None, []
        state.progress, state.activity = (
            Progress(first_step=step, step=step, total_steps=100_000),
            "Training.",
        )
        self._began, state.saves = time.monotonic(), launch.saves
        if index == 0 and launch.spec.checkpoint.enabled:
            self._saving = asyncio.create_task(self._keep_saving(state.attempt))

    async def _keep_saving(self, attempt):
        while self.state.running and self.state.attempt == attempt:
            self._commit()
            await asyncio.sleep(SAVE_SECONDS)

    def _stop(self):
        if self.state.running and not self.state.outcome:
            self._commit()
            self.state.outcome = Outcome.STOPPED

    def _commit(self):
        state = self._advance()
        facts = {"path": "checkpoints/x", "time": datetime.now(UTC), "bytes": 1, "timings": SaveTimings()}
        state.folder.checkpoint = CheckpointStatus(step=state.progress.step, attempt=state.attempt, **facts)
        state.commits = [*state.commits, state.folder.checkpoint][-RECENT:]
        state.saves.add_commit(state.folder.checkpoint)
        self.announce()
        return state.progress.step

    def _exit(self, code):
        if not self.exit_code.done():
            self.exit_code.set_result(code)
