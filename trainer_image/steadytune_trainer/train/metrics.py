"""The leader's `metrics.jsonl`, and the recent lines that each snapshot carries."""

import json
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import xxhash

from steadytune.status.snapshots import Source
from steadytune.store import files, logs, salvage
from steadytune.store.attempts import Claim
from steadytune_trainer.checkpoint.restoring.origin import InMemory, Origin
from steadytune_trainer.tiers.messages import LogMark

# Older lines have long left the leader's cache.
MOST_CARRIED_LINES = 10_000
_BLOCK_BYTES = 1 << 20


@dataclass
class _Written:
    """What the file holds, up to the step that the run is at."""

    bytes: int = 0
    hasher: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)
    last_line: str = ""

    def add(self, text: str) -> None:
        self.hasher.update(encoded := text.encode())
        self.bytes += len(encoded)
        self.last_line = text[text.rfind("\n", 0, -1) + 1 :] or self.last_line


class Metrics:
    def __init__(self, claim: Claim, origin: Origin | None, write: bool, warn: Callable[[str], None]) -> None:
        self._claim, self._warn = claim, warn
        self._recent: deque[tuple[int, str]] = deque(maxlen=MOST_CARRIED_LINES)
        self._written = _Written()
        self._log: logs.Log | None = None
        self.highest_step = 0
        """Steps up to this one have been taken before."""
        self.previous_step = 0
        """The last that an earlier attempt logged."""
        if write:
            memory = origin.memory if origin else None
            carried = memory.metrics.splitlines(keepends=True) if memory else []
            self._recent.extend((json.loads(text)["step"], text) for text in carried)
            if not (memory and self._go_on(memory)):
                self._rebuild(_history(claim, origin, list(map(json.loads, carried)), warn) if origin else [])
                steps = [
                    line["step"]
                    for line in filter(logs.is_metrics, logs.earlier_lines(claim, claim.folder.metrics))
                ]
                self.highest_step, self.previous_step = max(steps, default=0), steps[-1] if steps else 0
        self._resumed_line: logs.Line = json.loads(self._written.last_line or "{}")
        self.resumed_loss: float | None = self._resumed_line.get("loss")

    def write(self, step: int, **values: object) -> None:
        """`values` by their names in the file. Those that are None are left out."""
        known = {name: value for name, value in values.items() if value is not None}
        self._append({"step": step, **known, "time": time.time()})

    def amend_resumed_line(self, evaluation: logs.Line) -> None:
        if self._log and self._resumed_line:
            self._log.close()
            self._rebuild(logs.read_log(self._claim.folder.metrics, logs.is_metrics).lines[:-1])
            self._append(self._resumed_line | evaluation)

    def since(self, committed_step: int) -> str:
        """Returns the lines that no checkpoint has made durable. They would die with the leader's node."""
        while self._recent and self._recent[0][0] <= committed_step:
            self._recent.popleft()
        return "".join(text for _, text in self._recent)

    def mark(self) -> LogMark:
        written = self._written
        xxh3 = written.hasher.hexdigest()
        return LogMark(
            bytes=written.bytes, xxh3=xxh3, last_line=written.last_line, highest_step=self.highest_step
        )

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def _append(self, line: logs.Line) -> None:
        if self._log:
            text = json.dumps(line) + "\n"
            self._recent.append((line["step"], text))
            self._written.add(text)
            self._log.append(line)

    def _rebuild(self, history: list[logs.Line]) -> None:
        self._written = _Written()
        self._written.add(logs.encode(history).decode())
        self._log = logs.Log(self._claim, self._claim.folder.metrics, history, self._warn)

    def _go_on(self, memory: InMemory) -> bool:
        """Takes the file up where the snapshot left it, if it is intact so far. No old line is parsed."""
        mark, path, carried = memory.log, self._claim.folder.metrics, memory.metrics.encode()
        if not (mark and mark.last_line) or (durable := mark.bytes - len(carried)) < 0:
            return False
        hasher = xxhash.xxh3_64()
        with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
            for start in range(0, durable, _BLOCK_BYTES):
                hasher.update(file.read(min(_BLOCK_BYTES, durable - start)))
            hasher.update(carried)
            if hasher.hexdigest() != mark.xxh3:
                return False
            later = [mark.last_line.encode(), *file.read()[len(carried) :].splitlines(keepends=True)]
            self.previous_step = json.loads(next(each for each in reversed(later) if each.endswith(b"\n")))[
                "step"
            ]
            self._claim.check()
            if memory.source is Source.MEMORY:  # The leader before was on this node, so it is dead.
                os.truncate(path, durable)
                with path.open("ab") as same:
                    same.write(carried)
            else:
                file.seek(0)
                files.publish(path, file.read(durable) + carried)
            self.highest_step = max(mark.highest_step, self.previous_step)
            self._written = _Written(mark.bytes, hasher, mark.last_line)
            self._log = logs.Log(self._claim, path, None, self._warn)
        return self._log is not None


def _history(
    claim: Claim, origin: Origin, carried: list[logs.Line], warn: Callable[[str], None]
) -> list[logs.Line]:
    """Puts it together from every log that the run has."""
    attempt, step = origin.snapshot.order
    found, repair = salvage.metrics_until(claim, attempt, step)
    if repair:
        warn(repair)
    known = {line["step"]: line | {"time": 0} for line in found}
    newest = {line["step"]: line for line in carried}.values()
    if lost := [line for line in newest if known.get(line["step"]) != line | {"time": 0}]:
        logs.carry(claim.folder, attempt, "".join(json.dumps(line) + "\n" for line in lost))
        return logs.metrics_until(claim, attempt, step)
    return found
