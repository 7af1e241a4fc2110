"""The leader's trackers. Whatever one of them does, the worst that follows is a condition."""

import asyncio
import importlib.util
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from steadytune.events import Event, EventType
from steadytune.protocol import AgentConfig
from steadytune.spec import AnySpec
from steadytune.status.job import Trouble
from steadytune.status.snapshots import SnapshotId
from steadytune.store import files
from steadytune_trainer.tracking.board import Board
from steadytune_trainer.tracking.protocol import Answer, RunEnding, TrackerOrder

BOARD_SECONDS = 1
SILENCE_SECONDS = 120
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2, 60
# Below the time that a driver gives an agent to halt.
FINISH_SECONDS = 30
# Once a stopped or failed job's workers are done, this is enough for a healthy tracker to mark its run.
CLOSE_SECONDS = 2

BOARD = "tensorboard"
_PACKAGES = ("wandb", "mlflow")
_TITLES = {BOARD: "TensorBoard", "wandb": "Weights & Biases", "mlflow": "MLflow"}
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # A request that is sent again may be stored twice. A new process first asks what has arrived.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "WANDB_ERROR_REPORTING": "false",
}


class _Failed(Exception):
    pass


class Trackers:
    def __init__(
        self, config: AgentConfig, on_event: Callable[[Event], None], on_change: Callable[[], None]
    ) -> None:
        self._root, self._run_folder = Path(config.root), Path(config.run_folder)
        self._on_event, self._on_change = on_event, on_change
        self._claimed: tuple[int, AnySpec] | None = None
        self._order: TrackerOrder | None = None
        self._ended = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._channels: set[asyncio.StreamWriter] = set()
        self._problems: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._board: Board | None = None
        self._finish: asyncio.Task[None] | None = None

    @property
    def troubles(self) -> dict[Trouble, str]:
        return {Trouble.TRACKER_FAILING: " ".join(self._problems.values())} if self._problems else {}

    @property
    def finishing(self) -> bool:
        """Training has finished, and the job's success waits for the trackers."""
        return self._finish is not None

    def begin(self, attempt: int, spec: AnySpec) -> None:
        """The attempt has claimed the folder."""
        self._claimed = attempt, spec
        if self._order:
            self._tell(self._order.model_copy(update={"claimed": attempt}))
        for name in _PACKAGES:
            if getattr(spec.tracking, name) and not importlib.util.find_spec(name):
                self._fail(name, f"Its package is missing. Install steadytune with the [{name}] extra.")

    def follow(self, origin: SnapshotId | None) -> None:
        """The attempt has begun to train."""
        assert self._claimed
        attempt, spec = self._claimed
        edited = self._order is not None and self._order.spec != spec
        self._ended.clear()
        places = {"root": self._root, "run_folder": self._run_folder}
        self._tell(TrackerOrder(spec=spec, attempt=attempt, origin=origin, claimed=attempt, **places))
        for name in _TITLES:
            wanted = getattr(spec.tracking, name)
            if name in self._tasks and (not wanted or (edited and name != BOARD)):
                self._tasks.pop(name).cancel()
            idle = name not in self._tasks or self._tasks[name].done()
            if not wanted:
                self._problems.pop(name, None)
            elif idle and (name == BOARD or importlib.util.find_spec(name)):
                self._tasks[name] = asyncio.create_task(self._keep(name))

    def end(self, ending: RunEnding) -> None:
        """Only the first ending counts."""
        if self._order and not self._order.ending:
            self._tell(self._order.model_copy(update={"ending": ending}))
            self._ended.set()
            if ending is RunEnding.FINISHED:
                self._finish = asyncio.create_task(self._await_finish())

    async def close(self) -> None:
        """The agent is about to exit."""
        self.end(RunEnding.STOPPED)
        await self._drain(CLOSE_SECONDS)

    async def _await_finish(self) -> None:
        for name in await self._drain(FINISH_SECONDS):
            self._fail(name, f"It had not caught up {FINISH_SECONDS} s after the job's end.")
        self._finish = None
        self._on_change()

    async def _drain(self, seconds: float) -> list[str]:
        """Ends all trackers, and returns those that were cut short."""
        tasks = dict(self._tasks)
        if tasks and (late := (await asyncio.wait(tasks.values(), timeout=seconds))[1]):
            for task in late:
                task.cancel()
            await asyncio.wait(late)
        return [name for name, task in tasks.items() if task.cancelled()]

    def _tell(self, order: TrackerOrder) -> None:
        self._order = order
        for channel in self._channels:
            channel.write(order.model_dump_json().encode() + b"\n")

    async def _keep(self, name: str) -> None:
        """Tries again and again, and once more after the end."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            last_try, began = self._ended.is_set(), time.monotonic()
            try:
                return await (self._write_board() if name == BOARD else self._run_process(name))
            except _Failed as error:
                self._fail(name, str(error))
            except Exception as error:
                self._fail(name, files.explain(error) if isinstance(error, OSError) else repr(error))
            if last_try:
                return None
            if time.monotonic() - began > LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            await self._sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()

    async def _write_board(self) -> None:
        while order := self._order:
            await asyncio.to_thread(self._update_board, order)
            self._recover(BOARD)
            if order.ending:
                return
            await self._sleep(BOARD_SECONDS)

    def _update_board(self, order: TrackerOrder) -> None:
        if self._board and self._board.attempt != order.attempt:
            self._board.close()
            self._board = None
        self._board = self._board or Board(order)
        self._board.update(order)

    async def _run_process(self, name: str) -> None:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        process = None
        try:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "steadytune_trainer.tracking", name, str(theirs.fileno())),
                    # What the libraries print may hold credentials.
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=_DEFAULTS | os.environ,
                )
            assert self._order
            self._channels.add(writer)
            self._tell(self._order)
            await self._listen(name, reader, process)
        except TimeoutError:
            raise _Failed(f"It did not answer for {SILENCE_SECONDS} s.") from None
        finally:
            self._channels.discard(writer)
            writer.close()
            if process and process.returncode is None:
                _kill_tree(process.pid)

    async def _listen(
        self, name: str, reader: asyncio.StreamReader, process: asyncio.subprocess.Process
    ) -> None:
        last = Answer()
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            with suppress(ConnectionError):
                async for line in reader:
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
                    last = Answer.model_validate_json(line)
                    if last.where and last.where != self._places.get(name):
                        self._places[name] = last.where
                        self._say(EventType.TRACKER, name, f"The run in {_TITLES[name]} is {last.where}")
                    if last.where:
                        self._recover(name)
            status = await process.wait()
        if not last.ended:
            raise _Failed(last.problem or f"Its process ended with status {status}.")

    def _fail(self, name: str, reason: str) -> None:
        known = name in self._problems
        self._problems[name] = f"{_TITLES[name]} gets no metrics; training is not affected. {reason}"
        if not known:
            self._say(EventType.TRACKER_FAILED, name, self._problems[name])

    def _recover(self, name: str) -> None:
        if self._problems.pop(name, None):
            self._say(EventType.TRACKER, name, f"{_TITLES[name]} gets metrics again.")

    def _say(self, type_: EventType, name: str, message: str) -> None:
        self._on_event(Event.now(type_, message, tracker=name))


def _kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()
