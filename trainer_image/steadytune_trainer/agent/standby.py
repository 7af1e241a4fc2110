"""Worker processes that have done their imports and wait for an attempt."""

import asyncio
import signal

from steadytune_trainer.agent.process import WorkerProcess


class Standby:
    def __init__(self, size: int, store_socket: int) -> None:
        self._size, self._store_socket = size, store_socket
        self._workers: list[WorkerProcess] = []
        self._spawning = asyncio.Lock()

    async def fill(self) -> None:
        async with self._spawning:
            for worker in [each for each in self._workers if not each.alive]:
                self._workers.remove(worker)
                worker.close()
            while len(self._workers) < self._size:
                self._workers.append(await WorkerProcess.spawn(self._store_socket))

    def take(self) -> WorkerProcess:
        return self._workers.pop(0)

    def kill(self) -> None:
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
