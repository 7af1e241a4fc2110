"""Picks the checkpoint that a user names: a step, `best` or `last`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import checkpoints
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged, Score, best_first

_STEPS_LISTED = 30


def open_run(path: Path, field: str = "") -> RunFolder:
    folder = RunFolder(path)
    if not (path.is_dir() and (folder.is_run() or checkpoints.places(folder))):
        raise BadInput(
            f"{field}{': ' * bool(field)}{path} is not a run folder. "
            "Name the folder that --output or spec.storage.path named."
        )
    return folder


def choose(
    folder: RunFolder,
    step: int | str,
    field: str,
    check: Callable[[Checkpoint], object],
    warn: Callable[[str], None],
) -> Checkpoint:
    """`check` raises `Damaged` for a checkpoint that will not do. `best` and `last` then take the next."""
    newest_first = checkpoints.committed(folder)[::-1]
    if not newest_first:
        raise BadInput(f"{field}: {folder.path} has no checkpoint. Let that run save one first.")
    ranking = [score.step for score in best_first(_scores(newest_first))] if step == "best" else [step]
    candidates = [each for wanted in ranking for each in newest_first if wanted in (each.step, "last")]
    steps = list(map(str, sorted({each.step for each in newest_first})))
    listed = ["..."] * (len(steps) > _STEPS_LISTED) + steps[-_STEPS_LISTED:]
    others = f"Steps with a checkpoint: {', '.join(listed)}."
    if not candidates:
        missing = "of a step that was evaluated, so none is best" if step == "best" else f"at step {step}"
        raise BadInput(f"{field}: {folder.path} has no checkpoint {missing}. {others}")
    for candidate in candidates:
        try:
            check(candidate)
        except Damaged as damage:
            warn(f"The checkpoint at step {candidate.step} is damaged and is skipped: {damage}.")
            continue
        if step == "best" and candidate.step != ranking[0]:
            warn(
                f"Step {ranking[0]} had the lowest evaluation loss but has no intact checkpoint, so step "
                f"{candidate.step} is the best that there is. spec.checkpoint.keepBest keeps the best."
            )
        return candidate
    raise BadInput(
        f"{field}: every checkpoint for `{step}` in {folder.path} is damaged. Name another. {others}"
    )


def _scores(newest_first: list[Checkpoint]) -> list[Score]:
    for checkpoint in newest_first:
        with suppress(Damaged):
            return checkpoint.read_manifest().loop.scores
    return []
