"""The leader's `metrics.jsonl`, and the recent lines that each snapshot carries."""

import json
import time
from collections import deque

from steadytune.store import logs, salvage
from steadytune.store.manifest import LogMark
from steadytune_trainer.checkpoint.restoring.origin import Origin
from steadytune_trainer.runtime.context import CommonContext

# Older lines have long left the leader's cache.
MOST_CARRIED_LINES = 10_000


class Metrics:
    def __init__(self, context: CommonContext, origin: Origin | None) -> None:
        claim = self._claim = context.claim
        self._path, self._warn = claim.folder.metrics, context.link.warn
        self._recent: deque[tuple[int, str]] = deque(maxlen=MOST_CARRIED_LINES)
        self._log: logs.Log | None = None
        self._resumed_line: logs.Line = {}
        self._follows_own_attempt = context.assignment.history.follows_own_attempt
        last_steps = []
        if context.group.is_leader:
            own = logs.metrics_files(claim.folder, claim.number - 1)
            last_lines = (logs.last_metrics(each) for each in own if each.name == self._path.name)
            last_steps = [line["step"] for line in last_lines if line]
            self._log = (
                self._resume(origin) if origin else logs.Log.rebuild(claim, self._path, [], self._warn)
            )
            self._resumed_line = logs.last_metrics(self._path)
        self.highest_step: int = max(last_steps, default=0)
        """Steps up to this one have been taken before."""
        self.previous_step: int = last_steps[-1] if last_steps else 0
        """The last that an earlier attempt logged."""
        self.resumed_loss: float | None = self._resumed_line.get("loss")

    def write(self, step: int, **values: object) -> None:
        """`values` by their names in the file. Those that are None are left out."""
        known = {name: value for name, value in values.items() if value is not None}
        self._append({"step": step, **known, "time": time.time()})

    def amend_resumed_line(self, evaluation: logs.Line) -> None:
        if self._log and self._resumed_line:
            self._log.close()
            earlier = logs.read_log(self._path, logs.is_metrics).lines[:-1]
            self._log = logs.Log.rebuild(self._claim, self._path, earlier, self._warn)
            self._append(self._resumed_line | evaluation)

    def since(self, committed_step: int) -> str:
        """Returns the lines that no checkpoint has made durable. They would die with the leader's node."""
        while self._recent and self._recent[0][0] <= committed_step:
            self._recent.popleft()
        return "".join(text for _, text in self._recent)

    def mark(self) -> LogMark | None:
        return self._log.mark if self._log else None

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def _append(self, line: logs.Line) -> None:
        if self._log:
            self._recent.append((line["step"], json.dumps(line) + "\n"))
            self._log.append(line)

    def _resume(self, origin: Origin) -> logs.Log:
        """It parses the old lines only where a log has lost some."""
        claim, mark, (attempt, step) = self._claim, origin.manifest.log, origin.snapshot.order
        carried = origin.metrics
        logs.carry(claim.folder, attempt, carried)  # Now they are durable, and no later snapshot needs them.
        stored_bytes = sum(each.stat().st_size for each in logs.metrics_files(claim.folder, attempt))
        if mark and stored_bytes >= mark.bytes:
            in_place = self._follows_own_attempt
            if log := logs.Log.resume(
                claim, self._path, mark, carried.encode(), self._warn, in_place=in_place
            ):
                return log
        lines = salvage.metrics_until(claim, attempt, step, self._warn)
        return logs.Log.rebuild(claim, self._path, lines, self._warn)
