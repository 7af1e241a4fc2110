"""What a pod's log says besides the events: plain lines that need no terminal."""

import logging
import time

from steadytune.protocol import Report
from steadytune.status.job import Failure
from steadytune.text import printable

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10


class Narrator:
    def __init__(self) -> None:
        self._text, self._said_at = "", 0.0
        self._failure: Failure | None = None

    def progress(self, report: Report) -> None:
        """So that no long step, save, download or export is silent."""
        text = _describe(report)
        if text and text != self._text and time.monotonic() - self._said_at > PROGRESS_SECONDS:
            self._text, self._said_at = text, time.monotonic()
            log.info("%s", printable(text))

    def failure(self, failure: Failure) -> None:
        """Orders repeat the last failure, but it is told once."""
        if failure != self._failure:
            self._failure = failure
            log.info("The job's last failure: %s", printable(failure.describe(), lines=True))


def _describe(report: Report) -> str:
    now = report.progress
    if now is None or now.loss is None or not report.is_training:
        return report.describe()
    saving = "" if now.saving_step is None else f" Saving step {now.saving_step}: {now.saved_fraction:.0%}."
    return f"Step {now.step} of {now.total_steps}, {now.describe_step()}.{saving}"
