"""`metrics.jsonl` and `events.jsonl`.

Each attempt appends to a log of its own and to the top-level one, which it first rebuilds from the earlier
attempts' logs as a new file. So the top-level log follows the newest attempt, and a straggler's lines go
to a file that has no name any more.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from steadytune.store import attempts, files
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder

Line = dict[str, Any]
RETRY_SECONDS = 1
CARRIED, REPAIRED = "carried-metrics.jsonl", "repaired-metrics.jsonl"


class Content(NamedTuple):
    lines: list[Line]
    is_damaged: bool
    """It is missing, or a line before the last cannot be used."""


def is_event(line: Line) -> bool:
    kinds = {"time": int | float, "type": str, "message": str, "details": dict}
    return all(isinstance(line.get(key), kind) for key, kind in kinds.items())


def is_metrics(line: Line) -> bool:
    numbers = (value for name, value in line.items() if name != "samples")
    return type(line.get("step")) is int and all(isinstance(each, int | float) for each in numbers)


def read_log(path: Path, is_valid: Callable[[Line], bool]) -> Content:
    """Skips a line that is damaged, or that a crash or a full disk cut short."""
    lines, is_damaged = [], False
    try:
        with path.open("rb") as file:
            for text in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(line := json.loads(text), dict) and is_valid(line):
                        lines.append(line)
                        continue
                is_damaged |= text.endswith(b"\n")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        is_damaged = True
    return Content(lines, is_damaged)


def read_lines(path: Path) -> list[Line]:
    return read_log(path, lambda _: True).lines


def earlier_lines(claim: Claim, log: Path, last_attempt: int | None = None) -> list[Line]:
    limit = claim.number - 1 if last_attempt is None else last_attempt
    earlier = [number for number in attempts.numbers(claim.folder) if number <= limit]
    return [line for number in earlier for line in read_lines(claim.folder.attempt(number) / log.name)]


def metrics_until(claim: Claim, attempt: int, step: int) -> list[Line]:
    """One line for each step that led to the checkpoint of that attempt and step."""
    earlier = [claim.folder.attempt(number) for number in attempts.numbers(claim.folder) if number <= attempt]
    paths = [folder / name for folder in earlier for name in (CARRIED, claim.folder.metrics.name, REPAIRED)]
    by_step = {line["step"]: line for path in paths for line in read_log(path, is_metrics).lines}
    return [by_step[each] for each in sorted(by_step) if each <= step]


def carry(folder: RunFolder, attempt: int, lines: str) -> None:
    """Makes the metrics that came with a snapshot durable. Its attempt's own log may have died unsynced."""
    append_durably(folder.attempt(attempt) / CARRIED, lines)


def append_durably(path: Path, lines: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"\n{lines}")  # An earlier line may have been cut short.
        file.flush()
        os.fsync(file.fileno())


def encode(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class Log:
    """Writes in the background and keeps what the volume refuses, so that logging never stops training."""

    def __init__(
        self,
        claim: Claim,
        log: Path,
        history: Iterable[Line] | None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Without `history`, it appends to the file as it is.

        `warn` hears once of each time that the volume begins to refuse.
        """
        self._name, self._warn = log.name, warn
        claim.check()
        if history is not None:
            files.publish(log, encode(history))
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
                unwritten.extend(encode([line]))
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
        failing = False
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._unwritten.values()))
            try:
                self._write(self._unwritten)
                failing = False
            except OSError as error:
                if not failing:
                    self._warn(f"{self._name} cannot be written, so its lines wait. {files.explain(error)}")
                failing = True
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, RETRY_SECONDS)
        for descriptor in self._unwritten:
            with suppress(OSError):
                os.close(descriptor)
