"""What an agent and its workers say to each other, as JSON lines over a socket pair."""

from pathlib import Path

from pydantic import Field

from steadytune.bounded import Message
from steadytune.events import Event
from steadytune.protocol import Launch, Outcome, Progress, WorkerPhase
from steadytune.records import Record
from steadytune.spec import JobSpec
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.status.job import Failure, PassSize, Trouble
from steadytune.status.snapshots import SnapshotId
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder
from steadytune_trainer.runtime.history import History

HEARTBEAT_SECONDS = 0.25
# These phases run long library calls, so the agent takes I/O and changes in memory as their progress.
OPAQUE_PHASES = (WorkerPhase.STARTING, WorkerPhase.PREPARING, WorkerPhase.LOADING, WorkerPhase.EXPORTING)
SCRIPT_PHASES = (WorkerPhase.RUNNING, WorkerPhase.STEPPING)
"""The same holds for these, where a script's children count too."""


class Assignment(Record):
    attempt: int
    launch: Launch
    root: Path
    run_folder: Path
    rank: int
    ranks: int
    rank_on_host: int
    ranks_on_host: int
    agent_pid: int
    peer_port: int
    peer_secret: str = Field(repr=False)
    in_pod: bool = False
    history: History = History()
    """Empty except on the leader's node."""

    @property
    def job(self) -> JobSpec:
        """The spec, for the bundled trainer."""
        assert isinstance(self.launch.spec, JobSpec)
        return self.launch.spec

    @property
    def claim(self) -> Claim:
        return Claim(RunFolder(self.run_folder), self.attempt)


class Command(Record):
    assignment: Assignment | None = None
    stop: bool = False
    save: bool = False
    """Save at the end of the next step at which no save is under way."""
    dump_stacks: bool = False
    dump_collectives: bool = False


class Heartbeat(Record):
    phase: WorkerPhase = WorkerPhase.STARTING
    activity: Message = ""
    step: int = 0
    ticks: int = 0
    progress: Progress | None = None
    troubles: dict[Trouble, Message] = {}
    gpu: str | None = None
    """The UUID of the worker's GPU, for the agent to watch."""
    smaller_passes: PassSize | None = None
    """What the next attempt will take if this one runs out of memory."""
    terminating: bool = False
    """The script has been sent SIGTERM for a stop. However it ends now, that is no failure."""


class Update(Record):
    heartbeat: Heartbeat
    event: Event | None = None
    checkpoint: CheckpointStatus | None = None
    """With a `start` event, the one resumed from."""
    origin: SnapshotId | None = None
    """With `start`, the checkpoint or snapshot resumed from."""
    outcome: Outcome | None = None
    failure: Failure | None = None
    traceback: str | None = None
    collectives: str | None = None
    """The flight recorder's trace, as asked for."""
