"""`metrics.jsonl` and `events.jsonl`.

Each attempt appends to a log of its own and to the top-level one, which it first rebuilds from the earlier
attempts' logs as a new file. So the top-level log follows the newest attempt, and a straggler's lines go
to a file that has no name any more.
"""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadytune.store import attempts, files
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder

Line = dict[str, Any]
RETRY_SECONDS = 1
CARRIED = "carried-metrics.jsonl"


def read_lines(path: Path) -> list[Line]:
    """Skips a line that a crash or a full disk cut short."""
    lines = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                lines.append(json.loads(line))
    return lines


def earlier_lines(claim: Claim, log: Path, last_attempt: int | None = None) -> list[Line]:
    limit = claim.number - 1 if last_attempt is None else last_attempt
    earlier = [number for number in attempts.numbers(claim.folder) if number <= limit]
    return [line for number in earlier for line in read_lines(claim.folder.attempt(number) / log.name)]


def metrics_until(claim: Claim, attempt: int, step: int) -> list[Line]:
    """One line for each step that led to the checkpoint of that attempt and step."""
    earlier = [claim.folder.attempt(number) for number in attempts.numbers(claim.folder) if number <= attempt]
    paths = [folder / name for folder in earlier for name in (CARRIED, claim.folder.metrics.name)]
    by_step = {line["step"]: line for path in paths for line in read_lines(path)}
    return [by_step[each] for each in sorted(by_step) if each <= step]


def carry(folder: RunFolder, attempt: int, lines: str) -> None:
    """Makes the metrics that came with a snapshot durable. Its attempt's own log may have died unsynced."""
    with (folder.attempt(attempt) / CARRIED).open("a") as file:
        file.write(f"\n{lines}")  # An earlier line may have been cut short.
        file.flush()
        os.fsync(file.fileno())


def _encode(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class Log:
    """Writes in the background and keeps what the volume refuses, so that logging never stops training."""

    def __init__(self, claim: Claim, log: Path, history: Iterable[Line]) -> None:
        claim.check()
        files.publish(log, _encode(history))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._own = os.open(claim.path / log.name, flags, 0o666)
        self._unwritten = {self._own: bytearray(), os.open(log, flags, 0o666): bytearray()}
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._closed = False
        threading.Thread(target=self._run, name=log.name, daemon=True).start()

    def append(self, line: Line) -> None:
        with self._changed:
            for unwritten in self._unwritten.values():
                unwritten.extend(_encode([line]))
            self._changed.notify()

    def sync(self) -> None:
        """Blocks until every line so far is durable, or raises OSError."""
        self._write([self._own])
        os.fsync(self._own)
        with suppress(OSError):  # The top-level log can be rebuilt, so it must not fail a save.
            self._write(self._unwritten)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _write(self, descriptors: Iterable[int]) -> None:
        with self._writing:
            for descriptor in descriptors:
                while unwritten := self._unwritten[descriptor]:
                    written = os.write(descriptor, bytes(unwritten))
                    with self._changed:
                        del unwritten[:written]

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._unwritten.values()))
            try:
                self._write(self._unwritten)
            except OSError:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, RETRY_SECONDS)
        for descriptor in self._unwritten:
            with suppress(OSError):
                os.close(descriptor)
