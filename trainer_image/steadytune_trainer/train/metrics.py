"""The leader's `metrics.jsonl`, and the recent lines that each snapshot carries."""

import json
import time
from collections import deque
from collections.abc import Callable

from steadytune.store import logs, salvage
from steadytune.store.attempts import Claim
from steadytune_trainer.checkpoint.origin import Origin

# Older lines have long left the leader's cache.
MOST_CARRIED_LINES = 10_000


class Metrics:
    def __init__(self, claim: Claim, origin: Origin | None, write: bool, warn: Callable[[str], None]) -> None:
        self._claim, self._warn = claim, warn
        carried = (
            [json.loads(each) for each in origin.memory.metrics.splitlines()]
            if origin and origin.memory
            else []
        )
        self._recent: deque[tuple[int, str]] = deque(maxlen=MOST_CARRIED_LINES)
        for line in carried:
            self._remember(line)
        self._history = _history(claim, origin, carried, warn) if origin and write else []
        self._log = logs.Log(claim, claim.folder.metrics, self._history, warn) if write else None
        earlier = logs.earlier_lines(claim, claim.folder.metrics) if write else []
        steps = [line["step"] for line in filter(logs.is_metrics, earlier)]
        self.highest_step = max(steps, default=0)
        """Steps up to this one have been taken before."""
        self.previous_step = steps[-1] if steps else 0
        """The last that an earlier attempt logged."""
        self._resumed_line = self._history[-1] if self._history else {}
        self.resumed_loss: float | None = self._resumed_line.get("loss")

    def write(self, step: int, **values: object) -> None:
        """`values` by their names in the file. Those that are None are left out."""
        known = {name: value for name, value in values.items() if value is not None}
        self._append({"step": step, **known, "time": time.time()})

    def amend_resumed_line(self, evaluation: logs.Line) -> None:
        if self._log and self._resumed_line:
            self._log.close()
            self._log = logs.Log(self._claim, self._claim.folder.metrics, self._history[:-1], self._warn)
            self._append(self._resumed_line | evaluation)

    def since(self, committed_step: int) -> str:
        """The lines that no checkpoint has made durable. They would die with the leader's node."""
        while self._recent and self._recent[0][0] <= committed_step:
            self._recent.popleft()
        return "".join(text for _, text in self._recent)

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def _append(self, line: logs.Line) -> None:
        self._remember(line)
        if self._log:
            self._log.append(line)

    def _remember(self, line: logs.Line) -> None:
        self._recent.append((line["step"], json.dumps(line) + "\n"))


def _history(
    claim: Claim, origin: Origin, carried: list[logs.Line], warn: Callable[[str], None]
) -> list[logs.Line]:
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
