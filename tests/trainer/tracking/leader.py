"""The leader's trackers, beside a log that the test writes as a worker would. No torch is needed."""

import asyncio
import struct
import time

import psutil

from steadytune.protocol import AgentConfig
from steadytune.spec.jobfile import parse_spec
from steadytune.status.job import Trouble
from steadytune.status.snapshots import SnapshotId
from steadytune.store import attempts, logs
from steadytune.store.folder import RunFolder
from steadytune_trainer.agent.trackers import Trackers
from steadytune_trainer.tracking.protocol import RunEnding
from tests.runs import merged, wait_for
from tests.spec_cases import MINIMAL

ISOLATED = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "NO_PROXY": "127.0.0.1",
}


class Leader:
    """Its event loop runs only while the test waits for something."""

    def __init__(self, root, folder, changes):
        self.folder, self.spec, self.events = RunFolder(folder), parse_spec(merged(MINIMAL, changes)), []
        config = AgentConfig(
            job_uid="job", token_hash="", index=0, workers=1, root=str(root), run_folder=str(folder)
        )
        self.trackers = Trackers(config, self.events.append, lambda: None)
        self._runner, self._log = asyncio.Runner(), None

    def _call(self, function, *arguments):
        async def call():
            function(*arguments)

        self._runner.run(call())

    def claim(self):
        self.attempt = attempts.Claim(self.folder, attempts.last_number(self.folder) + 1)
        self.attempt.take(f"job-{id(self)}")
        self._call(self.trackers.begin, self.attempt.number, self.spec)
        return self

    def start(self, step=0):
        """Begins an attempt, from the checkpoint that the attempt before made at that step."""
        self.claim()
        before = self.attempt.number - 1
        origin = SnapshotId(step=step, attempt=before) if step else None
        self._log = logs.Log.rebuild(
            self.attempt, self.folder.metrics, logs.metrics_until(self.attempt, before, step)
        )
        self._call(self.trackers.follow, origin)
        return self

    def train(self, first, last, **more):
        """The loss tells which attempt took the step."""
        for step in range(first, last + 1):
            self._log.append({"step": step, "loss": self.attempt.number, "time": time.time(), **more})
        self._log.sync()
        return self

    def until(self, condition, what):
        return wait_for(lambda: self._runner.run(asyncio.sleep(0.02)) or condition(), what, pause=0)

    @property
    def trouble(self):
        return self.trackers.troubles.get(Trouble.TRACKER_FAILING, "")

    def processes(self):
        children = [each.as_dict(["pid", "cmdline"]) for each in psutil.Process().children()]
        ours = [each for each in children if "steadytune_trainer.tracking" in (each["cmdline"] or [])]
        return [psutil.Process(each["pid"]) for each in ours]

    def end(self):
        self._call(self.trackers.end, RunEnding.FINISHED)

    def finish(self):
        self.end()
        self.until(lambda: not self.trackers.finishing, "the trackers to finish")

    def stop(self):
        self._runner.run(self.trackers.close())

    def die(self):
        self._runner.close()


def board_points(folder, tag="loss"):
    """From the raw files, by TensorBoard's own reader, which verifies the checksums."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [
        event for path in sorted(folder.glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()
    ]
    return [(e.step, value.simple_value) for e in events for value in e.summary.value if value.tag == tag]


def as_float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def wandb_records(folder):
    """Of the one offline run there. Its log is in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, place, pieces, records = path.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, place + 4)
        pieces += data[place + 7 : place + 7 + size]
        place += 7 + size
        place += left if (left := -place % 32768) < 7 else 0
        if kind in (1, 4):
            records.append(Record.FromString(pieces))
            pieces = b""
    return records
