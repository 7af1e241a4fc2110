"""Passes a worker's standard error on, and remembers how it ends."""

import asyncio
import os
import sys
from contextlib import suppress

KEPT_BYTES = 64 << 10


class Output:
    def __init__(self, pipe: int) -> None:
        self._pipe, self._tail, self._open = pipe, b"", True
        os.set_blocking(pipe, False)
        asyncio.get_running_loop().add_reader(pipe, self._relay)

    def tail(self) -> str:
        """It does not wait for the pipe's end, which a child of the worker may hold open."""
        self._relay()
        return self._tail.decode(errors="replace")

    def _relay(self) -> None:
        if not self._open:
            return
        with suppress(BlockingIOError):
            if not (chunk := os.read(self._pipe, 1 << 20)):
                asyncio.get_running_loop().remove_reader(self._pipe)
                os.close(self._pipe)
                self._open = False
            self._tail = (self._tail + chunk)[-KEPT_BYTES:]
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()
