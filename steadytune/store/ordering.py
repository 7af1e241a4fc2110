"""Which checkpoint to take. A resume, `startFrom`, an export and the agent's scan all decide by these rules.

Both functions are pure. Callers differ only in where they list checkpoints and how closely they check one.
"""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from steadytune.store.manifest import Damaged, Score, best_first


class Saved(Protocol):
    @property
    def order(self) -> tuple[int, int]: ...
    @property
    def step(self) -> int: ...


S = TypeVar("S", bound=Saved)
T = TypeVar("T")


def candidates(saved: Iterable[S], step: int | str = "last", scores: Iterable[Score] = ()) -> list[S]:
    """Those that may stand for a step, `last` or `best`, the preferred one first."""
    newest_first = sorted(saved, key=lambda each: each.order, reverse=True)
    ranking = [score.step for score in best_first(list(scores))] if step == "best" else [step]
    return [each for wanted in ranking for each in newest_first if wanted in (each.step, "last")]


def first_intact(
    preferred: Iterable[S], check: Callable[[S], T], on_damage: Callable[[S, Damaged], None] = lambda *_: None
) -> T | None:
    """What `check` returns for the first one for which it does not raise `Damaged`."""
    for candidate in preferred:
        try:
            return check(candidate)
        except Damaged as damage:
            on_damage(candidate, damage)
    return None
