"""Checkpoints, where a run starts from, and what it leaves at the end."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from steadytune.spec.section import Count, Duration, Section, Text, require


class Memory(Section):
    """Snapshots in the pods' memory, from which a job restarts without waiting for the volume."""

    enabled: bool = True
    """With `false`, every restart reads the newest checkpoint from the volume."""
    every_steps: Count | None = None
    """Take a snapshot every N steps. Default: as often as costs under 1% of the time."""
    replicas: Annotated[int, Field(ge=0, le=8)] | None = None
    """How many other nodes get a copy of each shard. Default: 1, if there is another node and room."""


class Checkpointing(Section):
    """When to save and what to keep. With no interval, one is chosen from the measured cost of a save."""

    enabled: bool = True
    """With `false` nothing is saved, and any restart begins at step 0."""
    every_steps: Count | None = None
    """Save every N steps. If the previous save is still running, training waits for it."""
    every: Duration | None = None
    """Save at this interval, such as `10m`. A save is postponed while the previous one is running."""
    every_epochs: Count | None = None
    """Also save at the end of every Nth epoch."""
    keep_last: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_best: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Also save and keep the N steps with the lowest evaluation loss. Default: 1 with evaluation data."""
    keep_every_steps: Count | None = None
    """Also save every Nth step, and never delete those checkpoints."""
    keep_spread: Count | None = None
    """Also keep so many older checkpoints, spread over the whole run so far. It adds no save."""
    memory: Memory = Field(default_factory=Memory)

    _INTERVAL: ClassVar = "set everySteps or every, not both"
    cel: ClassVar = {"!(has(self.everySteps) && has(self.every))": _INTERVAL}

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.every_steps and self.every), self._INTERVAL)
        return self


_STEP = "step must be a number from 1, best or last"


def _step(value: int | str) -> int | str:
    require(value in ("best", "last") or (type(value) is int and value > 0), _STEP)
    return value


class StartFrom(Section):
    """Begin with another run's checkpoint, or with an adapter. It is copied, so it may then be deleted."""

    run: Text | None = None
    """The other run's folder."""
    adapter: Text | None = None
    """A PEFT LoRA adapter, in place of `run`: a folder, or a hub id that may end in `@revision`."""
    step: Annotated[int | str, PlainValidator(_step), WithJsonSchema({"type": "int-or-string"})] = "last"
    """A step that has a checkpoint, `best` or `last`."""
    restore: Literal["weights", "optimizer", "all"] = "weights"
    """What to load. `weights` and `optimizer` (weights and Adam's moments) begin at step 0 with this job's
    data and schedule. `all` also restores the step and the position in the data."""

    _ONE: ClassVar = "set either run or adapter"
    _ONLY_WEIGHTS: ClassVar = "an adapter has only weights; remove step and restore"
    cel: ClassVar = {
        "type(self.step) == int ? self.step > 0 : self.step in ['best', 'last']": _STEP,
        "has(self.run) != has(self.adapter)": _ONE,
        "!has(self.adapter) || self.restore == 'weights' && "
        "type(self.step) == string && self.step == 'last'": _ONLY_WEIGHTS,
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(bool(self.run) != bool(self.adapter), self._ONE)
        require(not self.adapter or (self.step, self.restore) == ("last", "weights"), self._ONLY_WEIGHTS)
        return self


_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]*"
_PLACE_PATTERN = f"^(s3://{_NAME}(/.*)?|hf://{_NAME}/{_NAME}/?)$"


class Export(Section):
    """The Hugging Face model or adapter that is written to `model/` at the end."""

    enabled: bool = True
    """Whether to write the export."""
    select: Literal["last", "best"] = "last"
    """Which step: the last, or the one with the lowest evaluation loss."""
    merge: bool = False
    """Also write `merged/`, the base model with the LoRA adapter added in."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of a full or merged model. `auto` is the training precision, but bf16 in place of fp32 for a
    quantized release. Adapters stay fp32."""
    publish: Annotated[str, Field(max_length=1024)] | None = None
    """Also upload it to `s3://bucket/path` or `hf://owner/name`. With `merge`, that is the merged model."""

    _PLACE: ClassVar = "publish must be s3://bucket/path or hf://owner/name"
    _NOTHING: ClassVar = "publish needs an export; enable it or remove the field"
    cel: ClassVar = {
        f"!has(self.publish) || self.publish.matches('{_PLACE_PATTERN}')": _PLACE,
        "!has(self.publish) || self.enabled": _NOTHING,
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.publish is None or re.search(_PLACE_PATTERN, self.publish), self._PLACE)
        require(self.enabled or not self.publish, self._NOTHING)
        return self
