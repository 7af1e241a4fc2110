"""One worker process, from standby to death."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import IO, Self

import psutil

from steadytune_trainer.agent.output import Output
from steadytune_trainer.runtime.wire import OPAQUE_PHASES, SCRIPT_PHASES, Command, Heartbeat, Update

DUMP_SECONDS = 2
# Heartbeats alone change a worker's resident memory by less than this.
BUSY_BYTES = 1 << 20
# Read when torch and the tokenizers are imported, so they cannot wait for an assignment.
SCRIPT_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_FR_BUFFER_SIZE": "2000",
    # The flight recorder then tells a collective that the GPU has started from one that is only queued.
    "TORCH_NCCL_ENABLE_TIMING": "1",
    # The agents name hangs and take the traces. By default torch would end a stuck worker after 8 minutes,
    # and sit on an NCCL error for one, to leave time for dumps of its own.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}
WORKER_VARIABLES = SCRIPT_VARIABLES | {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages: loading is mostly page faults.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
# A script's usage is costly to look up, with all its children, so that waits until it has been so long quiet.
QUIET_SECONDS = 1


class _Adopted:
    """A child that another process has forked. It stands in for an `asyncio.subprocess.Process`."""

    def __init__(self, pid: int) -> None:
        self.pid, self._ended = pid, asyncio.Event()
        self.returncode: int | None = None
        threading.Thread(target=self._reap, args=[asyncio.get_running_loop()], daemon=True).start()

    async def wait(self) -> None:
        await self._ended.wait()

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        loop.call_soon_threadsafe(self._ended.set)


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process | _Adopted,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        stacks: IO[bytes],
        output: Output,
    ) -> None:
        self.process, self.output = process, output
        self.heartbeat = Heartbeat()
        self.heard_at = self.advanced_at = time.monotonic()
        self._reader, self._writer = streams
        self._stacks = stacks
        self._collectives: asyncio.Future[str] | None = None
        self._usage = (0, 0)

    @classmethod
    async def spawn(cls, registry: int, script: Sequence[str] = ()) -> Self:
        """`script` has the further arguments of a worker that stands by for one."""
        ours, theirs = socket.socketpair()
        # Not on the volume, which may be the very thing that hangs.
        stacks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        reading, writing = os.pipe()
        with theirs, open(writing, "wb") as errors:  # noqa: ASYNC230, PTH123
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "steadytune_trainer.worker"),
                *map(str, (theirs.fileno(), stacks.fileno(), registry)),
                *script,
                stdin=asyncio.subprocess.DEVNULL,
                stderr=errors,
                pass_fds=(theirs.fileno(), stacks.fileno(), registry),
                env=(SCRIPT_VARIABLES if script else WORKER_VARIABLES) | os.environ,
            )
        return cls(process, await _streams(ours), stacks, Output(reading))

    @classmethod
    async def adopt(cls, pid: int, channel: int, stacks: int, errors: int) -> Self:
        streams = await _streams(socket.socket(fileno=channel))
        return cls(_Adopted(pid), streams, os.fdopen(stacks, "a+b", buffering=0), Output(errors))

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(command.model_dump_json().encode() + b"\n")

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when the process has."""
        ending = asyncio.create_task(self._stop_reading_at_its_end())
        with suppress(ConnectionError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                update = Update.model_validate_json(line)
                old, new = self.heartbeat, update.heartbeat
                self.heartbeat, self.heard_at = new, time.monotonic()
                if (old.phase, old.step, old.ticks) != (new.phase, new.step, new.ticks):
                    self.advanced_at = self.heard_at
                if update.collectives is not None and self._collectives and not self._collectives.done():
                    self._collectives.set_result(update.collectives)
                yield update
        await ending

    async def _stop_reading_at_its_end(self) -> None:
        """A child of the worker may hold the channel open. What has been sent is still read."""
        await self.process.wait()
        with suppress(OSError):
            self._writer.get_extra_info("socket").shutdown(socket.SHUT_RD)

    def look_for_progress(self) -> None:
        phase, is_quiet = self.heartbeat.phase, time.monotonic() - self.advanced_at >= QUIET_SECONDS
        if (phase in OPAQUE_PHASES or (phase in SCRIPT_PHASES and is_quiet)) and self._has_worked():
            self.advanced_at = time.monotonic()

    def _has_worked(self) -> bool:
        """Since it was last seen to. CPU time is no sign, as a rank spins while it waits for its GPU."""
        with suppress(psutil.Error):
            if self.alive:
                processes, least_moved = [psutil.Process(self.process.pid)], 1
                if self.heartbeat.phase in SCRIPT_PHASES:  # Its loggers write a little even while it hangs.
                    processes, least_moved = processes + processes[0].children(recursive=True), BUSY_BYTES
                moved = sum(io.read_bytes + io.write_bytes for io in (p.io_counters() for p in processes))
                resident = sum(each.memory_info().rss for each in processes)
                if abs(moved - self._usage[0]) >= least_moved or abs(resident - self._usage[1]) >= BUSY_BYTES:
                    self._usage = moved, resident
                    return True
        return False

    def stacks(self) -> str:
        """What the process last dumped, on request or when it crashed."""
        return os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace")

    async def ask_where_it_stands(self) -> tuple[str, str]:
        """Its stacks and its flight recorder's trace. It does no harm, but a frozen process gives neither."""
        self._stacks.truncate(0)
        self.send(Command(dump_stacks=True))
        stacks = await self._await_stacks()
        trace = self._collectives = asyncio.get_running_loop().create_future()
        self.send(Command(dump_collectives=True))
        await asyncio.wait([trace], timeout=DUMP_SECONDS)
        self._has_worked()  # Answering us is no progress.
        return stacks, trace.result() if trace.done() else ""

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

    async def kill_descendants(self) -> None:
        """A script leads a process group. Once it is dead, the rest of that are this agent's children."""
        await self.process.wait()
        threading.Thread(target=_end_group, args=[self.process.pid], daemon=True).start()

    def close(self) -> None:
        self._writer.close()
        self._stacks.close()


def _end_group(group: int) -> None:
    with suppress(ChildProcessError, ProcessLookupError):
        # Only while we have a child in it is the group's id sure to be the script's.
        os.waitid(os.P_PGID, group, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        os.killpg(group, signal.SIGKILL)
        while True:
            os.waitpid(-group, 0)


async def _streams(channel: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_unix_connection(sock=channel, limit=1 << 26)
