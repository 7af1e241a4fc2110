"""A committed checkpoint, as the status, the reports and the totals know it."""

from pydantic import AwareDatetime

from steadytune.bounded import Message, Whole
from steadytune.records import Record
from steadytune.status.snapshots import Ordered


class SaveTimings(Record):
    """The cost of one save, on the slowest rank."""

    blocked_seconds: float = 0
    """How long training waited for the save."""
    write_seconds: float = 0
    """The time to hash, write and sync a shard."""
    commit_seconds: float = 0
    """The time from the end of the step until the manifest was ready."""
    slowest_rank: Whole | None = None
    """The rank whose shard took longest to write."""


class CheckpointStatus(Record, Ordered):
    """A committed checkpoint, as its manifest describes it."""

    step: Whole
    """The last step whose result it holds."""
    attempt: Whole
    """The attempt that wrote it."""
    path: Message
    """Its folder, relative to the run folder."""
    time: AwareDatetime
    """When it was committed."""
    bytes: Whole
    """The size of all its shards."""
    eval_loss: float | None = None
    """The evaluation loss, if that step was evaluated."""
    timings: SaveTimings
