"""The lines of `events.jsonl`."""

import time
from enum import StrEnum, auto
from typing import Any, Self

from steadytune.bounded import Message
from steadytune.records import Record


class EventType(StrEnum):
    START = auto()
    PROTECT = auto()
    PLAN = auto()
    DATA = auto()
    MIX = auto()
    EXAMPLE = auto()
    TOKEN_ROWS = "tokenRows"
    START_FROM = "startFrom"
    LENGTH = auto()
    COMPILE = auto()
    REFERENCE = auto()
    EVALUATION = auto()
    SAMPLE = auto()
    COMMIT = auto()
    STOP = auto()
    EARLY_STOP = "earlyStop"
    EXPORT = auto()
    PUBLISH = auto()
    TRACKER = auto()
    FINISH = auto()
    FAILURE = auto()
    DIVERGED = auto()
    WARNING = auto()
    SAVE_FAILED = "saveFailed"
    DAMAGED = auto()
    STEPS_LOST = "stepsLost"
    TRACKER_FAILED = "trackerFailed"
    LOSS_SPIKE = "lossSpike"
    ZERO_GRADIENT = "zeroGradient"
    SKIPPED = auto()


WARNING_EVENTS = (
    *(EventType.WARNING, EventType.SAVE_FAILED, EventType.DAMAGED, EventType.STEPS_LOST),
    *(EventType.TRACKER_FAILED, EventType.LOSS_SPIKE, EventType.ZERO_GRADIENT, EventType.SKIPPED),
)


class Event(Record):
    time: float
    type: str
    """An `EventType`, or one that a later release has added."""
    message: Message
    details: dict[str, Any] = {}

    @classmethod
    def now(cls, type_: EventType, message: str, /, **details: Any) -> Self:
        return cls(time=time.time(), type=type_, message=message, details=details)
