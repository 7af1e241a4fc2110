"""The `status` of a FineTuneJob. It is all that the recovery policy remembers between decisions."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from steadytune.data_summary import DataSummary
from steadytune.records import Record
from steadytune.text import shorten
from steadytune.totals import Totals

MESSAGE_LIMIT = 1500
HOST_MEMORY_ADVICE = "Raise spec.resources.limits.memory, lower spec.training.microBatchTokens or add nodes."


def _shorten(text: str) -> str:
    return shorten(text.encode(errors="replace").decode(), MESSAGE_LIMIT)


def _fits(number: int) -> int:
    if not 0 <= number < 2**62:
        raise ValueError("is out of range")
    return number


# These come from pods, and must not be able to break the status or the metrics.
Message = Annotated[str, AfterValidator(_shorten)]
Whole = Annotated[int, AfterValidator(_fits)]


class Phase(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class FailureKind(StrEnum):
    CRASH = "Crash"
    HANG = "Hang"
    OUT_OF_MEMORY = "OutOfMemory"
    NODE_LOST = "NodeLost"
    STORAGE = "Storage"
    NETWORK = "Network"
    STOP_TIMEOUT = "StopTimeout"
    BAD_INPUT = "BadInput"
    HARDWARE = "Hardware"
    HUB = "Hub"


class Trouble(StrEnum):
    """Conditions that are true while something needs attention but training goes on."""

    SAVE_FAILING = "SaveFailing"
    SAVES_BLOCK = "SavesBlockTraining"
    SAVE_OUTLASTS_STOP = "SaveOutlastsStopTimeout"
    CHECKPOINT_DAMAGED = "CheckpointDamaged"
    SLOW_RANK = "SlowRank"
    GPUS_UNUSED = "GPUsUnused"
    PLAN_WARNING = "PlanWarning"
    TRACKER_FAILING = "TrackerFailing"
    SNAPSHOTS_UNPINNED = "SnapshotsUnpinned"


class Failure(Record):
    """What went wrong first, and where."""

    kind: FailureKind
    """The kind of fault."""
    message: Message
    """What happened, and what to do where that is known."""
    time: AwareDatetime
    """When it happened."""
    attempt: Whole | None = None
    """The attempt that it ended."""
    rank: Whole | None = None
    """The rank that failed. For a lost pod, its first rank."""
    pod: Message | None = None
    """That rank's pod."""
    node: Message | None = None
    """That pod's node."""
    phase: Message | None = None
    """What the rank was doing: preparing, loading, forward, backward, saving, evaluating, exporting..."""
    step: Whole | None = None
    """The step that was under way."""
    repeatable: bool = False
    """Whether the program is at fault rather than the machine, so that a restart may meet it again."""

    def describe(self) -> str:
        facts = {
            "rank": self.rank,
            "pod": self.pod,
            "node": self.node,
            "phase": self.phase,
            "step": self.step,
        }
        where = ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
        return f"{self.kind} ({where}): {self.message}" if where else f"{self.kind}: {self.message}"


class SaveTimings(Record):
    """The cost of one save, on the slowest rank."""

    blocked_seconds: float = 0
    """How long training stood still for it."""
    write_seconds: float = 0
    """Hashing, writing and syncing a shard."""
    commit_seconds: float = 0
    """From the step's end until the manifest was ready."""
    slowest_rank: Whole | None = None
    """The rank whose shard took longest to write."""


class CheckpointStatus(Record):
    """A committed checkpoint, as its manifest describes it."""

    step: Whole
    """The last step whose result it holds."""
    attempt: Whole
    """The attempt that wrote it."""
    path: Message
    """Its folder, from the run folder."""
    time: AwareDatetime
    """When it was committed."""
    bytes: Whole
    """The size of all its shards."""
    eval_loss: float | None = None
    """If that step was evaluated."""
    timings: SaveTimings

    @property
    def order(self) -> tuple[int, int]:
        """Sorts oldest first. A later attempt's checkpoint is newer even at a lower step."""
        return self.attempt, self.step


class TimeSplit(Record):
    """Where the wall time since `startTime` went. The parts add up to it."""

    training_seconds: float = 0
    """Steps taken for the first time."""
    blocked_seconds: float = 0
    """Training waited for a save."""
    evaluating_seconds: float = 0
    """Measuring the evaluation loss."""
    exporting_seconds: float = 0
    """Writing `model/`."""
    redone_seconds: float = 0
    """Steps taken again after a restart."""
    starting_seconds: float = 0
    """Waiting for pods, preparing data and loading the model, at the start and after a pause."""
    recovering_seconds: float = 0
    """From the last progress before a restart until training went on."""
    paused_seconds: float = 0
    """Suspended, or ended and later revived."""

    @property
    def total(self) -> float:
        return float(sum(seconds for _, seconds in self))

    @property
    def parts(self) -> dict[str, float]:
        return {name.removesuffix("_seconds"): seconds for name, seconds in self}


def describe_part(part: str) -> str:
    return {"blocked": "blocked by saves", "redone": "redone steps"}.get(part, part)


class AttemptState(StrEnum):
    ACTIVE = "Active"
    STOPPING = "Stopping"
    HALTING = "Halting"
    ENDED = "Ended"


class Attempt(Record):
    """One start of all workers. It is stored here before any agent is told of it."""

    number: int
    """Rises with each attempt in the run folder."""
    state: AttemptState
    """Stopping: the ranks save and then stop. Halting: they are being killed."""
    since: AwareDatetime
    """When it entered that state."""
    spec_hash: str
    """Of the settings that it runs with; an edit to them stops it."""
    trained: bool = False
    """Whether it got as far as training."""
    cause: Failure | None = None
    """The earliest failure known so far."""
    counted: TimeSplit = Field(default_factory=TimeSplit)
    """How much of its time is already in the job's time split."""


class Strike(Record):
    """A failure that a node may be to blame for."""

    node: str
    """The node's name."""
    weight: int = 1
    """A node that fell silent, or whose GPU failed, counts as several failures."""
    time: AwareDatetime
    """When it happened."""


class Gang(Record):
    """The group in which the pods are admitted together."""

    name: str
    """Of the PodGroup, or of Kueue's Workload."""
    pod_hash: str
    """Of the settings that its pods are built from; an edit to them makes a new group."""
    avoid_nodes: list[str] = []
    """The nodes that its first pods kept away from. Kueue takes only replacements that are alike."""


class SaveRequest(Record):
    """The last request by the annotation `steadytune.dev/save` that was answered."""

    value: Message
    """The annotation's value."""
    step: Whole | None = None
    """The step that was saved for it. Unset if nothing could be saved; an Event says why."""


class Condition(Record):
    """A standard Kubernetes condition."""

    type: str
    status: Literal["True", "False"]
    reason: str
    message: Message = ""
    last_transition_time: AwareDatetime
    observed_generation: int | None = None


class JobStatus(Record):
    """How the job is doing."""

    phase: Phase = Phase.PENDING
    """Where the job stands."""
    message: Message = ""
    """What it is doing or waiting for, or why it failed."""
    conditions: list[Condition] = []
    """Running, Suspended, Succeeded and Failed, and warnings while they hold."""
    step: int = 0
    """The last step that was completed."""
    total_steps: int | None = None
    """The run's length."""
    time_left: str | None = None
    """How long the remaining steps will take at this attempt's pace, such as `2h05m`."""
    loss: float | None = None
    """The last step's loss per trained token."""
    eval_loss: float | None = None
    """The last evaluation's loss per trained token."""
    tokens_per_second: float | None = None
    """The last step's speed, over all ranks."""
    data: DataSummary | None = None
    """What became of the training data's rows."""
    eval_data: DataSummary | None = None
    """The same for the evaluation data."""
    restarts: int = 0
    """All attempts after the first, warned stops included."""
    failures_in_a_row: int = 0
    """Counted failures since the last new checkpoint; `recovery.maxRestarts` bounds it."""
    latest_checkpoint: CheckpointStatus | None = None
    save_request: SaveRequest | None = None
    last_failure: Failure | None = None
    time: TimeSplit = Field(default_factory=TimeSplit)
    totals: Totals = Field(default_factory=Totals)
    start_time: AwareDatetime | None = None
    """When the job was first seen."""
    completion_time: AwareDatetime | None = None
    """When it succeeded or failed."""
    active_since: AwareDatetime | None = None
    """Since when it has held nodes. Unset while it holds none."""
    active_seconds: float = 0
    """How long it held nodes before that. `activeDeadlineSeconds` bounds the sum."""
    observed_generation: int | None = None
    """The `metadata.generation` that this status answers."""
    image: str | None = None
    """The default trainer image, pinned at the first start so that an operator upgrade leaves it alone."""
    attempt: Attempt | None = None
    pods: list[str] = []
    """The names of the pods that the job should have, by node index."""
    pods_named: int = 0
    """How many pod names have been given out. No name is used twice."""
    gang: Gang | None = None
    strikes: list[Strike] = []
    """Recent failures by node. New pods keep away from a node that has several."""
    ended_with: str | None = None
    """Hash of the settings that the job ended with. An edit to them revives it."""

    def condition(self, type_: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == type_), None)

    def is_true(self, condition: str) -> bool:
        return any(each.type == condition and each.status == "True" for each in self.conditions)

    def set_condition(self, type_: str, holds: bool, reason: str, message: str, now: datetime) -> None:
        old = self.condition(type_)
        new = Condition(
            type=type_,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=old.last_transition_time if old and self.is_true(type_) == holds else now,
            observed_generation=self.observed_generation,
        )
        if old:
            self.conditions[self.conditions.index(old)] = new
        else:
            self.conditions.append(new)
