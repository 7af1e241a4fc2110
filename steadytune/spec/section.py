"""What the sections of a spec are made of."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, ConfigDict, Field

from steadytune.records import Record
from steadytune.units import DURATION_PATTERN, seconds

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _longer_than_zero(duration: str) -> str:
    require(seconds(duration) > 0, "must be longer than zero")
    return duration


Duration = Annotated[str, Field(pattern=DURATION_PATTERN, max_length=48), AfterValidator(_longer_than_zero)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(Record):
    """Part of the spec. A misspelt field or a value of the wrong type is an error, as in the cluster."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False)

    cel: ClassVar[dict[str, str]] = {}
    """CEL rule to message."""


class SecretKey(Section):
    """A value in a Secret of the job's namespace. The kubelet reads it; the operator never does."""

    name: Annotated[str, Field(pattern=NAME_PATTERN, max_length=253)]
    """The Secret's name."""
    key: Annotated[str, Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)] = "token"
    """The key within it."""
