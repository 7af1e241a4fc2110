"""The lines of `metrics.jsonl`, as they are written."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from steadytune.store import logs
from steadytune.store.attempts import Claim
from steadytune.store.logs import Line
from steadytune.text import printable
from steadytune_trainer.tracking.protocol import TrackerOrder


class Feed:
    """An attempt's history, and then its own log, which unlike the top-level one only grows.

    Steps never fall, but the resumed step comes twice if its evaluation is added later.
    """

    def __init__(self, order: TrackerOrder) -> None:
        self.attempt, origin = order.attempt, order.origin
        claim = Claim(order.claim.folder, self.attempt)
        self._history = logs.metrics_until(claim, origin.attempt, origin.step) if origin else []
        self._path, self._offset = claim.path / claim.folder.metrics.name, 0

    def read(self) -> list[Line]:
        """What is new since the last call."""
        if not self._path.exists():  # A script may never report a step.
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *whole, _unfinished = file.read().split(b"\n")
        lines, self._history = self._history, []
        for text in whole:
            self._offset += len(text) + 1
            with suppress(ValueError):
                lines.append(json.loads(text))
        return lines


def values(line: Line) -> dict[str, float]:
    return {
        name: value
        for name, value in line.items()
        if name not in ("step", "time") and type(value) in (int, float)
    }


def samples(line: Line) -> str | None:
    """The step's prompts and responses, as one text."""
    parts = [f"Prompt: {each['prompt']}\nResponse: {each['response']}" for each in line.get("samples", [])]
    return printable("\n\n".join(parts), lines=True) if parts else None


def unseen(lines: Iterable[Line], last_steps: dict[str, int]) -> Iterator[tuple[Line, dict[str, float]]]:
    """Each line with those of its values that lie past their metric's last step, which it moves on."""
    for line in lines:
        new = {name: value for name, value in values(line).items() if line["step"] > last_steps.get(name, -1)}
        last_steps |= dict.fromkeys(new, int(line["step"]))
        if new:
            yield line, new
