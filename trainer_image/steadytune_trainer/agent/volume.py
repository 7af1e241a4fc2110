"""The agent's side of the run folder. All of it may block, so it runs off the event loop."""

import logging
from contextlib import suppress
from pathlib import Path

from steadytune import paths
from steadytune.errors import BadInput
from steadytune.events import Event, EventType
from steadytune.protocol import AgentConfig, FolderReport
from steadytune.spec import AnySpec
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import Failure
from steadytune.status.totals import SaveTotals
from steadytune.store import checkpoints, files, logs, record, salvage
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune.store.hold import FolderBusy, hold, release, try_volume
from steadytune_trainer.runtime.history import History, commit_in


class Volume:
    def __init__(self, config: AgentConfig) -> None:
        self.folder = RunFolder(Path(config.run_folder))
        self.history = History()
        self.repairs: list[str] = []
        """What `begin` has mended."""
        self.is_last = False
        """Whether the job's other agents have all left or fallen silent."""
        self._job_uid = config.job_uid
        self._field = "spec.storage.path" if config.in_pod else "--output"
        self._root = Path(config.root) if config.in_pod else None
        self._attempt = 0
        """The last that this agent has led."""
        self._hold: int | None = None
        self._events: logs.Log | None = None
        self._logged_failures: set[object] = set()

    def inspect(self, try_writing: bool, known: CheckpointStatus | None = None) -> FolderReport:
        try:
            if self._hold is None:
                if self._root:
                    paths.check_run_folder(self.folder.path, self._root)
                self._hold = hold(self.folder, self._job_uid, self._field)
            elif try_writing:
                try_volume(self.folder, self._field)
            return FolderReport(
                last_attempt=checkpoints.last_attempt(self.folder),
                checkpoint=checkpoints.latest(self.folder, known),
            )
        except BadInput as error:
            return FolderReport(obstacle=str(error), fatal=not isinstance(error, FolderBusy))
        except OSError as error:
            return FolderReport(obstacle=f"Waiting for the volume: {files.explain(error)}")

    def begin(self, number: int, spec: AnySpec, heard: SaveTotals | None = None) -> SaveTotals:
        """The leader's part before any worker starts. A run with another recipe is left as it is.

        Returns the job's saves: those that the driver has heard of, and those that only the folder knows.
        """
        if self._root:
            paths.check_links(spec, self._root)
        record.check_settings(self.folder, spec, self._root)
        claim = Claim(self.folder, number)
        claim.take(self._job_uid)
        self.sync_events()
        is_next = number == self._attempt + 1
        self._attempt, self.repairs = number, []
        lines = [] if is_next and self._events and self._events.follow(claim) else self._read_events(claim)
        self.history.follows_own_attempt = is_next
        # A leader may have died between a manifest and its line in the log.
        newest = checkpoints.latest(self.folder, self.history.last_commit)
        saves = (heard or SaveTotals()).model_copy(deep=True)
        failure_times = [line["time"] for line in lines if line["type"] == EventType.SAVE_FAILED]
        saves.catch_up(filter(None, [newest, *map(commit_in, lines)]), failure_times)
        return saves

    def _read_events(self, claim: Claim) -> list[logs.Line]:
        lines = salvage.events_before(claim, self.repairs.append)
        previous, warn = self._events, logging.getLogger(__name__).warning
        self._events = logs.Log.rebuild(claim, self.folder.events, lines, warn)
        self.history = History.of(lines)
        if previous:
            previous.close()
        failures = (line for line in lines if line["type"] == EventType.FAILURE)
        self._logged_failures |= {line["details"].get("time") for line in failures}
        return lines

    def log(self, event: Event) -> None:
        """Does not block."""
        if self._events:
            self._events.append(line := event.plain())
            self.history.add(line)

    def log_failure(self, failure: Failure) -> None:
        """Does not block. Orders repeat the last failure, but it is logged once."""
        details = failure.plain()
        if self._events and details["time"] not in self._logged_failures:
            self._logged_failures.add(details["time"])
            self.log(Event.now(EventType.FAILURE, failure.describe(), **details))

    def sync_events(self) -> None:
        if self._events:
            with suppress(OSError):
                self._events.sync()

    def close(self) -> None:
        self.sync_events()
        if self.is_last:
            release(self.folder, self._job_uid)

    def keep_file(self, attempt: int, name: str, text: str) -> None:
        """An attempt that never claimed the folder leaves nothing in it."""
        with suppress(OSError):
            (self.folder.attempt(attempt) / name).write_text(text, errors="replace")
