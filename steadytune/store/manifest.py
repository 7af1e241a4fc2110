"""`manifest.json`, whose presence makes a folder of shards a checkpoint."""

import json
from typing import Any, Self

from pydantic import AwareDatetime

from steadytune.errors import BadInput
from steadytune.records import Record, digest
from steadytune.status.checkpoints import SaveTimings
from steadytune.status.job import Trouble
from steadytune.store.folder import FORMAT_VERSION


class Damaged(Exception):
    """A checkpoint is not as it was committed."""


class Shard(Record):
    name: str
    bytes: int
    xxh3: str


class TensorInfo(Record):
    shape: list[int]
    """Of the whole tensor, not of a shard's slice."""
    dtype: str


class Score(Record):
    """A step's loss, usually that of its evaluation."""

    step: int
    loss: float


def best_first(scores: list[Score]) -> list[Score]:
    """Of two equal losses the earlier is the better: to match the best is no improvement."""
    return sorted(scores, key=lambda score: (score.loss, score.step))


class LossScale(Record):
    """What the loss is multiplied by in fp16, so that small gradients do not round to zero."""

    value: float
    calm_steps: int = 0
    """Since it last changed."""


class Alarm(Record):
    """Steps that went wrong in one way, with few calm ones between them."""

    kind: Trouble
    step: int
    last_step: int
    loss: float
    usual: float
    """The loss before."""


class Health(Record):
    """What a run needs of its own history to tell when training goes wrong."""

    losses: list[float] = []
    """Of the last steps that were no spike."""
    lowest: float | None = None
    """The lowest median that those have had."""
    alarms: list[Alarm] = []
    skipped: list[int] = []
    """The steps that were not finite."""
    first: Score | None = None
    """The run's first step, with its training loss."""
    worse_since: int | None = None
    """From this step on, every loss has been far above the first."""

    @property
    def bad_steps(self) -> list[int]:
        """Those from before which a checkpoint is kept."""
        return [*(alarm.step for alarm in self.alarms), *filter(None, [self.worse_since])]


class LogMark(Record):
    """The size and the hash of `metrics.jsonl` at the end of a step."""

    bytes: int
    xxh3: str


class LoopState(Record):
    """What a checkpoint holds besides tensors."""

    precision: str = "fp32"
    """The type that the run computed in."""
    loss_scale: LossScale | None = None
    scores: list[Score] = []
    """Every evaluation up to this step. The best steps and early stopping follow from them."""
    health: Health = Health()


class Checksummed(Record):
    """A stored record with a format version, and a checksum that shows any changed bit."""

    format_version: int = FORMAT_VERSION

    def seal(self) -> bytes:
        content = self.plain()
        return json.dumps({**content, "checksum": digest(content)}, indent=1).encode() + b"\n"

    @classmethod
    def unseal(cls, stored: bytes, name: str) -> Self:
        return cls.model_validate(cls.checked_content(stored, name))

    @staticmethod
    def checked_content(stored: bytes, name: str) -> dict[str, Any]:
        try:
            content = json.loads(stored)
        except ValueError:
            raise Damaged(f"{name} is cut short or is not JSON") from None
        if not isinstance(content, dict) or content.pop("checksum", None) != digest(content):
            raise Damaged(f"{name} does not match its checksum")
        if content["formatVersion"] > FORMAT_VERSION:
            raise BadInput(f"{name} was written by a newer steadytune. Upgrade, or set spec.image to it.")
        return content


class Manifest(Checksummed):
    step: int
    attempt: int
    time: AwareDatetime
    recipe: str
    """The fingerprint of the run's recipe."""
    ranks: int
    threads: int
    """Per rank. It changes the order of sums on a CPU, so a resumed run keeps it."""
    timings: SaveTimings
    loop: LoopState = LoopState()
    log: LogMark | None = None
    files: list[Shard]
    tensors: dict[str, TensorInfo]

    def check_recipe(self, fingerprint: str) -> None:
        if self.recipe != fingerprint:
            raise Damaged("it belongs to a run with another recipe")
