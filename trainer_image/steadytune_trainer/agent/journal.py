"""What has happened on this node: told in the pod's log, and kept for the driver, which may be away."""

import logging
import time
from collections import deque

from steadytune.events import Event, EventType
from steadytune.protocol import RECENT, Report
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import Failure, SaveRequest
from steadytune.status.totals import SaveTotals
from steadytune.text import printable
from steadytune_trainer.agent.volume import Volume

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10
_EXAMPLE = "The first example is in events.jsonl, in the run folder."


class Journal:
    def __init__(self, volume: Volume) -> None:
        self.notes: deque[Event] = deque(maxlen=RECENT)
        self.commits: deque[CheckpointStatus] = deque(maxlen=RECENT)
        self.saves = SaveTotals()
        self.save_request: SaveRequest | None = None
        self._volume, self._asked_at_step = volume, 0
        self._text, self._said_at = "", 0.0
        self._failure: Failure | None = None

    def begin_attempt(self) -> None:
        self.commits.clear()
        self.save_request = None

    def add_save_request(self, value: str, step: int) -> bool:
        """Returns False if it is the last one again, as orders are repeated."""
        if self.save_request and self.save_request.value == value:
            return False
        log.info("Asked for a save.")
        self.save_request, self._asked_at_step = SaveRequest(value=value), step
        return True

    def add(self, event: Event, commit: CheckpointStatus | None = None) -> None:
        # A pod's log has more readers than its volume, so no training row goes there.
        log.info("%s", _EXAMPLE if event.type == EventType.EXAMPLE else printable(event.message))
        self._volume.log(event)
        if commit:
            self.commits.append(commit)
            if self.save_request and commit.step >= self._asked_at_step:
                self.save_request.step = self.save_request.step or commit.step
            self.saves.add_commit(commit)
        else:
            self.notes.append(event)
        if event.type == EventType.SAVE_FAILED:
            self.saves.add_failure(event.time)

    def tell_progress(self, report: Report) -> None:
        """So that no long step, save, download or export is silent."""
        text = _describe(report)
        if text and text != self._text and time.monotonic() - self._said_at > PROGRESS_SECONDS:
            self._text, self._said_at = text, time.monotonic()
            log.info("%s", printable(text))

    def add_failure(self, failure: Failure) -> None:
        """Orders repeat the last failure, but it is told once."""
        self._volume.log_failure(failure)
        if failure != self._failure:
            self._failure = failure
            log.info("The job's last failure: %s", printable(failure.describe(), lines=True))


def _describe(report: Report) -> str:
    now = report.progress
    if now is None or now.loss is None or not report.is_training:
        return report.describe()
    saving = "" if now.saving_step is None else f" Saving step {now.saving_step}: {now.saved_fraction:.0%}."
    length = "" if now.total_steps is None else f" of {now.total_steps}"
    return f"Step {now.step}{length}, {now.describe_step()}.{saving}"
