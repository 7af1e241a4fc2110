"""`protect`: what a training loop of one's own calls. Outside a job it does nothing."""

from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat


class Protected:
    """The loop's side of a run. This class is all that there is outside a job."""

    step = 0
    """The step under way. Before the first, the one that was restored."""

    def steps(self, total: int) -> Iterator[int]:
        """Yields the steps that are left, up to `total`. A step ends where the next begins."""
        for self.step in range(self.step + 1, total + 1):  # noqa: B020
            yield self.step

    def log(self, **values: SupportsFloat) -> None:
        """Adds numbers to this step's line in `metrics.jsonl`. The leader's count."""


_in_job: Callable[[dict[str, Any]], Protected] | None = None


def protect(**objects: Any) -> Protected:
    """Restores the objects from the run's newest state, and keeps them safe from then on.

    Each has `state_dict` and `load_state_dict`, or is a dict or a generator. All ranks must call it, once.
    """
    return _in_job(objects) if _in_job else Protected()


def serve(protector: Callable[[dict[str, Any]], Protected]) -> None:
    """A worker calls this before it runs a script."""
    global _in_job
    _in_job = protector
