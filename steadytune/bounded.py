"""Fields whose values come from pods. They are bounded, so that none can break the status or the metrics."""

from typing import Annotated

from pydantic import AfterValidator

from steadytune.text import shorten

MESSAGE_LIMIT = 1500


def _shorten(text: str) -> str:
    return shorten(text.encode(errors="replace").decode(), MESSAGE_LIMIT)


def _fits(number: int) -> int:
    if not 0 <= number < 2**62:
        raise ValueError("is out of range")
    return number


Message = Annotated[str, AfterValidator(_shorten)]
Whole = Annotated[int, AfterValidator(_fits)]
