"""One worker process, from standby to death."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import IO, Self

import psutil

from steadytune_trainer.wire import OPAQUE_PHASES, Command, Heartbeat, Update

DUMP_SECONDS = 2
# Between two looks, a heartbeat alone uses less than this.
BUSY_CPU_SECONDS = 0.025
# Read when torch and the tokenizers are imported, so they cannot wait for an assignment.
_DEFAULTS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages: loading is mostly page faults.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_FR_BUFFER_SIZE": "2000",
}


class WorkerProcess:
    """Spawned rather than forked: some imports touch CUDA, which does not survive a fork."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        stacks: IO[bytes],
    ) -> None:
        self.process = process
        self.heartbeat = Heartbeat()
        self.heard_at = self.advanced_at = time.monotonic()
        self._reader, self._writer = streams
        self._stacks = stacks
        self._usage = (0.0, 0)

    @classmethod
    async def spawn(cls, store_socket: int) -> Self:
        ours, theirs = socket.socketpair()
        # Not on the volume, which may be the very thing that hangs.
        stacks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "steadytune_trainer.worker"),
                *(str(theirs.fileno()), str(stacks.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), stacks.fileno(), store_socket),
                env=_DEFAULTS | os.environ,
            )
        return cls(process, await asyncio.open_unix_connection(sock=ours, limit=1 << 24), stacks)

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(command.model_dump_json().encode() + b"\n")

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when the process has."""
        with suppress(ConnectionError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                update = Update.model_validate_json(line)
                old, new = self.heartbeat, update.heartbeat
                self.heartbeat, self.heard_at = new, time.monotonic()
                if (old.phase, old.step, old.ticks) != (new.phase, new.step, new.ticks):
                    self.advanced_at = self.heard_at
                yield update
        await self.process.wait()

    def look_for_progress(self) -> None:
        if not self.alive or self.heartbeat.phase not in OPAQUE_PHASES:
            return
        with suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            io = process.io_counters()
            before, self._usage = self._usage, (sum(process.cpu_times()[:2]), io.read_bytes + io.write_bytes)
            if self._usage[0] - before[0] > BUSY_CPU_SECONDS or self._usage[1] != before[1]:
                self.advanced_at = time.monotonic()

    def stacks(self) -> str:
        """What the process last dumped, on request or when it crashed."""
        return os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace")

    async def ask_for_stacks(self, with_collectives: bool = False) -> str:
        """Harmless without the collectives, but a frozen process does not answer."""
        self._stacks.truncate(0)
        self.send(Command(dump_stacks=True, dump_collectives=with_collectives))
        return await self._await_stacks()

    async def force_stacks(self) -> str:
        """Works without the interpreter's lock, and for that reason may crash the process.

        A stopped process is woken, and answers with the line at which it was stopped.
        """
        self._stacks.truncate(0)
        if self.alive:  # To the main thread, which could move on while another handled the signal.
            ctypes.CDLL(None).tgkill(self.process.pid, self.process.pid, signal.SIGUSR1)
        self.signal(signal.SIGCONT)
        return await self._await_stacks()

    async def _await_stacks(self) -> str:
        deadline, seen = time.monotonic() + DUMP_SECONDS, ""
        while self.alive and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            before, seen = seen, self.stacks()
            if seen and seen == before:
                break
        return seen

    def signal(self, number: int) -> None:
        # Not Process.send_signal, which may reap the child and so hide how it died.
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def close(self) -> None:
        self._writer.close()
        self._stacks.close()
