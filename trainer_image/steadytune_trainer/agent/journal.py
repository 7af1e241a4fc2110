"""What has happened on this node. Each event is logged, and kept for the driver, which may be away."""

import logging
from collections import deque

from steadytune.events import Event, EventType
from steadytune.protocol import RECENT
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import SaveRequest
from steadytune.status.totals import SaveTotals
from steadytune.text import printable
from steadytune_trainer.agent.volume import Volume

log = logging.getLogger(__name__)

_EXAMPLE = "The first example is in events.jsonl, in the run folder."


class Journal:
    def __init__(self, volume: Volume) -> None:
        self.notes: deque[Event] = deque(maxlen=RECENT)
        self.commits: deque[CheckpointStatus] = deque(maxlen=RECENT)
        self.saves = SaveTotals()
        self.save_request: SaveRequest | None = None
        self._volume, self._asked_at_step = volume, 0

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
