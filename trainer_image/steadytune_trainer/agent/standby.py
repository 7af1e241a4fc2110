"""Worker processes that have done their imports and wait for an attempt.

Each worker forks its own successor. The agent spawns only the first ones, and any that are missing.
"""

import asyncio
import ctypes
import signal
import socket
from collections.abc import Callable

from steadytune.protocol import AgentConfig
from steadytune_trainer.agent.process import WorkerProcess

_PR_SET_CHILD_SUBREAPER = 36


class Standby:
    def __init__(self, config: AgentConfig, on_change: Callable[[], None]) -> None:
        self._size, self._on_change = config.workers, on_change
        self._script = [config.root, config.script.model_dump_json()] if config.script else []
        self._workers: list[WorkerProcess] = []
        self._warm: set[WorkerProcess] = set()
        self._changing = asyncio.Lock()
        self._registry, self._workers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    @property
    def is_warm(self) -> bool:
        return sum(worker.alive for worker in self._warm) >= self._size

    async def fill(self) -> None:
        async with self._changing:
            for worker in [each for each in self._workers if not each.alive]:
                self._remove(worker).close()
            while len(self._workers) < self._size:
                worker = await WorkerProcess.spawn(self._workers_end.fileno(), self._script)
                self._workers.append(worker)

    async def listen(self) -> None:
        """A process says when it stands by. A forked one also brings its channel, stacks and errors."""
        while True:
            await _readable(self._registry)
            pid, descriptors, *_ = socket.recv_fds(self._registry, 32, 3)
            async with self._changing:
                if descriptors:
                    self._workers.insert(0, await WorkerProcess.adopt(int(pid), *descriptors))
                self._warm |= {each for each in self._workers if each.process.pid == int(pid)}
                for surplus in self._workers[self._size :]:
                    self._remove(surplus).close()  # It ends when its channel does.
            if self.is_warm:
                self._on_change()

    def take(self) -> WorkerProcess:
        return self._remove(self._workers[0])

    def kill(self) -> None:
        for worker in self._workers:
            worker.signal(signal.SIGKILL)

    def _remove(self, worker: WorkerProcess) -> WorkerProcess:
        self._workers.remove(worker)
        self._warm.discard(worker)
        return worker


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
