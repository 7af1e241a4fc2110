"""The leader's `metrics.jsonl`."""

import time

from steadytune.store import logs
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint


class Metrics:
    def __init__(self, claim: Claim, origin: Checkpoint | None, write: bool) -> None:
        self._claim = claim
        self._history = logs.metrics_until(claim, origin.attempt, origin.step) if origin and write else []
        self._log = logs.Log(claim, claim.folder.metrics, self._history) if write else None
        earlier = logs.earlier_lines(claim, claim.folder.metrics) if write else []
        self.highest_step = max((line["step"] for line in earlier), default=0)
        """Steps up to this one have been taken before."""
        self._resumed_line = self._history[-1] if self._history else {}

    def write(self, step: int, **values: float | None) -> None:
        """`values` by their names in the file. Those that are None are left out."""
        if self._log:
            known = {name: value for name, value in values.items() if value is not None}
            self._log.append({"step": step, **known, "time": time.time()})

    def amend_resumed_line(self, eval_loss: float) -> None:
        if self._log and self._resumed_line:
            self._log.close()
            self._log = logs.Log(self._claim, self._claim.folder.metrics, self._history[:-1])
            self._log.append(self._resumed_line | {"evalLoss": eval_loss})

    def sync(self) -> None:
        """Called before each commit, so that a checkpoint's steps are never missing from the log."""
        if self._log:
            self._log.sync()
