"""Applies a function to a stream of tasks in several processes, and yields the results in order.

The caller has threads and perhaps CUDA, so it cannot be forked. A spawned `ProcessPoolExecutor` hangs if a
process is killed while it sends a result, and tells no exit status by which to know a lack of memory.
A helper here is a fresh interpreter with one socket, and it ends as soon as the pipe from its parent closes.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from steadytune.errors import BadInput
from steadytune_trainer.runtime import memory

ALONE_SECONDS = 3.0
"""Helpers take about this long to start, so shorter work is done without them."""
MAX_HELPERS = 16
"""One process reads the rows, and it cannot feed more."""
HELPER_BYTES = 2**30
"""The free memory that each helper needs, with room for a large vocabulary and a long row."""

Task = TypeVar("Task")
Result = TypeVar("Result")


def usable_processes(groups: list[Path] | None = None) -> int:
    """How many processes the CPUs and the memory of our control groups can keep busy."""
    cpus = len(os.sched_getaffinity(0))
    for group in memory.own_groups("cpu") if groups is None else groups:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # It is of the other version, or has no limit.
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                cpus = min(cpus, quota // period) if quota > 0 else cpus
    return max(1, min(cpus, MAX_HELPERS, memory.available_bytes(groups) // HELPER_BYTES))


def ordered_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], processes: int | None = None
) -> Generator[Result, None, None]:
    """By default the caller works alone at first, and goes on while any helpers start.

    With a number of `processes` above 1, that many helpers do all the work.
    """
    count = processes or usable_processes()
    alone_until = time.monotonic() + (0 if processes else ALONE_SECONDS)
    helpers: list[_Helper] = []
    busy: deque[_Helper] = deque()
    with ExitStack() as stack:
        for task in tasks:
            if count > 1 and not helpers and time.monotonic() >= alone_until:
                helpers = [stack.enter_context(closing(_Helper())) for _ in range(count)]
                pickled = pickle.dumps(work)
                for each in helpers:
                    each.send(pickled)
            free = (each for each in helpers if each not in busy and each.is_ready(wait=bool(processes)))
            if helper := next(free, None):
                helper.send(task)
                busy.append(helper)
            elif busy:
                result = busy[0].receive()
                busy[0].send(task)
                busy.rotate(-1)
                yield result
            else:
                yield work(task)
        for helper in busy:
            yield helper.receive()


class _Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        environment = {
            # A model's own tokenizer class is on the path only of the process that loaded it.
            "PYTHONPATH": os.pathsep.join(sys.path),
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                process_group=0,  # Ctrl-C is for the parent to handle.
            )
        self._connection = Connection(ours.detach())
        self._ready = False

    def is_ready(self, *, wait: bool) -> bool:
        if not self._ready and (wait or self._connection.poll()):
            self._ready = self.receive()
        return self._ready

    def send(self, value: object) -> None:
        with self._noticing_death():
            self._connection.send(value)

    def receive(self) -> Any:
        with self._noticing_death():
            result = self._connection.recv()
        if isinstance(result, BadInput):
            raise result
        return result

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            status = self._process.wait()
            if status == -signal.SIGKILL and memory.oom_kills():
                raise MemoryError("A tokenizing process was killed.") from None
            raise RuntimeError(f"A tokenizing process ended with status {status}.") from None

    def close(self) -> None:
        with self._process, self._connection:
            self._process.kill()


def _serve(connection: Connection) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        # Taken whole before the slow imports, so that the parent does not wait for them.
        work = pickle.loads(connection.recv())
        connection.send(True)
        while True:
            task = connection.recv()
            try:
                connection.send(work(task))
            except BadInput as error:
                connection.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
