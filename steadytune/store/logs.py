"""`metrics.jsonl` and `events.jsonl`.

Each attempt appends to a log of its own and to the top-level one, which it first rebuilds from the earlier
attempts' logs as a new file. So the top-level log follows the newest attempt, and a straggler's lines go
to a file that has no name any more. So that a restart need not parse a long run's lines, a state has a
`LogMark` of the top-level log.
"""

import json
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from steadytune.store import attempts, files
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import LogMark

Line = dict[str, Any]
Warn = Callable[[str], None]
RETRY_SECONDS = 1
CARRIED, REPAIRED = "carried-metrics.jsonl", "repaired-metrics.jsonl"
_BLOCK_BYTES = _LOOK_BACK_BYTES = 1 << 18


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


def _parse(text: bytes, is_valid: Callable[[Line], bool]) -> Line | None:
    with suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(text), dict) and is_valid(line):
            return line
    return None


def read_log(path: Path, is_valid: Callable[[Line], bool]) -> Content:
    """Skips a line that is damaged, or that a crash or a full disk cut short."""
    try:
        texts = path.read_bytes().splitlines(keepends=True)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return Content([], is_damaged=True)
    lines = [_parse(text, is_valid) for text in texts]
    is_damaged = any(line is None and text.endswith(b"\n") for text, line in zip(texts, lines, strict=True))
    return Content([line for line in lines if line is not None], is_damaged)


def last_metrics(path: Path) -> Line:
    """Returns the last line that can be used, or an empty one. It reads no more than it must."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(text)
        while end > 0:
            start = text.rfind(b"\n", 0, end - 1) + 1
            if line := _parse(text[start:end], is_metrics):
                return line
            end = start
    return {}


def metrics_files(folder: RunFolder, last_attempt: int) -> list[Path]:
    """Returns the attempts' own logs. Of two lines for a step, that in the later file counts."""
    earlier = [folder.attempt(number) for number in attempts.numbers(folder) if number <= last_attempt]
    paths = (each / name for each in earlier for name in (CARRIED, folder.metrics.name, REPAIRED))
    return [path for path in paths if path.is_file()]


def metrics_until(claim: Claim, attempt: int, step: int) -> list[Line]:
    """One line for each step that led to the checkpoint of that attempt and step."""
    paths = metrics_files(claim.folder, attempt)
    by_step = {line["step"]: line for path in paths for line in read_log(path, is_metrics).lines}
    return [by_step[each] for each in sorted(by_step) if each <= step]


def carry(folder: RunFolder, attempt: int, lines: str) -> None:
    """Makes the metrics that came with a snapshot durable. It stores those that its attempt's log lacks."""
    logged: set[str] = set()
    with suppress(OSError), (folder.attempt(attempt) / folder.metrics.name).open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - len(lines) - _LOOK_BACK_BYTES))
        tail = file.read().decode(errors="replace")
        os.fsync(file.fileno())
        logged = set(tail.splitlines(keepends=True))
    if lacking := "".join(line for line in lines.splitlines(keepends=True) if line not in logged):
        append_durably(folder.attempt(attempt) / CARRIED, lacking)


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

    def __init__(self, claim: Claim, log: Path, hasher: xxhash.xxh3_64, warn: Warn) -> None:
        """`hasher` has seen all of `log`. `warn` hears once of each time that the volume begins to refuse."""
        self._path, self._warn = log, warn
        self._own, self._top = _open(claim.path / log.name), _open(log)
        self._bytes, self._hasher = os.fstat(self._top).st_size, hasher
        self._unwritten = {self._own: bytearray(), self._top: bytearray()}
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._closed = False
        threading.Thread(target=self._run, name=log.name, daemon=True).start()

    @classmethod
    def rebuild(cls, claim: Claim, log: Path, history: Iterable[Line], warn: Warn = lambda _: None) -> Self:
        claim.check()
        files.publish(log, content := encode(history))
        return cls(claim, log, xxhash.xxh3_64(content), warn)

    @classmethod
    def resume(
        cls, claim: Claim, log: Path, mark: LogMark, carried: bytes, warn: Warn, *, in_place: bool
    ) -> Self | None:
        """Takes the file up at the mark, before which come the `carried` lines. None if it is not intact.

        `in_place` says that whoever wrote to it before is dead.
        """
        durable, hasher = max(0, mark.bytes - len(carried)), xxhash.xxh3_64()
        with suppress(OSError), log.open("rb") as file:
            for start in range(0, durable, _BLOCK_BYTES):
                hasher.update(file.read(min(_BLOCK_BYTES, durable - start)))
            hasher.update(carried)
            if hasher.hexdigest() == mark.xxh3:
                claim.check()
                if in_place:
                    os.truncate(log, durable)
                    with log.open("ab") as same:
                        same.write(carried)
                else:
                    files.publish(log, os.pread(file.fileno(), durable, 0) + carried)
                return cls(claim, log, hasher, warn)
        return None

    @property
    def mark(self) -> LogMark:
        return LogMark(bytes=self._bytes, xxh3=self._hasher.hexdigest())

    def follow(self, claim: Claim) -> bool:
        """Goes on in the next attempt's folder. Returns False if the top-level file is not as we left it."""
        with suppress(OSError):
            found = self._path.stat()
            if found.st_size == self._bytes and os.path.samestat(found, os.fstat(self._top)):
                own, before = _open(claim.path / self._path.name), self._own
                with self._writing, self._changed:
                    self._own, self._unwritten[own] = own, self._unwritten.pop(before)
                os.close(before)
                return True
        return False

    def append(self, line: Line) -> None:
        text = encode([line])
        with self._changed:
            self._bytes += len(text)
            self._hasher.update(text)
            for unwritten in self._unwritten.values():
                unwritten.extend(text)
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
                    self._warn(
                        f"{self._path.name} cannot be written, so its lines wait. {files.explain(error)}"
                    )
                failing = True
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, RETRY_SECONDS)
        for descriptor in self._unwritten:
            with suppress(OSError):
                os.close(descriptor)


def _open(log: Path) -> int:
    return os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
