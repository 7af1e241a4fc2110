"""Picks the checkpoint that a user names: a step, `best` or `last`."""

from collections.abc import Callable
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.events import EventType
from steadytune.store import checkpoints, logs, ordering
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged, Score, best_first

_STEPS_LISTED = 30


def open_run(path: Path, field: str = "") -> RunFolder:
    folder = RunFolder(path)
    if not (path.is_dir() and (folder.is_run() or checkpoints.places(folder))):
        fix = "Name the folder that --output or spec.storage.path named."
        if (path / "adapter_config.json").is_file():
            fix += " To go on from this adapter, name it in spec.startFrom.adapter."
        message = f"{path} is not a run folder. {fix}"
        raise BadInput(f"{field}: {message}" if field else message)
    return folder


def choose(
    folder: RunFolder,
    step: int | str,
    field: str,
    check: Callable[[Checkpoint], object],
    how_to_name: str = "Name that step",
) -> Checkpoint:
    """`check` raises `Damaged` for a checkpoint that will not do. No other step ever stands in for the one
    that was asked for: the error offers the next best, and says `how_to_name` it.
    """
    saved = checkpoints.committed(folder)
    if not saved:
        raise BadInput(f"{field}: {folder.path} has no checkpoint. Let that run save one first.")
    scores = _scores(saved) if step == "best" else []
    candidates = ordering.candidates(saved, step, scores)
    steps = list(map(str, sorted({each.step for each in saved})))
    listed = ["...", *steps[-_STEPS_LISTED:]] if len(steps) > _STEPS_LISTED else steps
    others = f"Steps with a checkpoint: {', '.join(listed)}."
    if not candidates:
        missing = "of a step that was evaluated, so none is best" if step == "best" else f"at step {step}"
        raise BadInput(f"{field}: {folder.path} has no checkpoint {missing}. {others}")

    def checked(candidate: Checkpoint) -> Checkpoint:
        check(candidate)
        return candidate

    damages: dict[int, Damaged] = {}
    wanted = best_first(scores)[0].step if scores else candidates[0].step
    chosen = ordering.first_intact(candidates, checked, lambda each, why: damages.update({each.step: why}))
    if chosen is None:
        raise BadInput(
            f"{field}: every checkpoint for `{step}` in {folder.path} is damaged. "
            f"In that of step {candidates[0].step}, {damages[candidates[0].step]}. Name another. {others}"
        )
    if chosen.step != wanted:
        lack = (
            f"its checkpoint is damaged: {damages[wanted]}" if wanted in damages else "it has no checkpoint"
        )
        raise BadInput(
            f"{field}: the {step} step is {wanted}, but {lack}. The {step} that is intact is step "
            f"{chosen.step}. {how_to_name} to take it."
        )
    if step == "last" and (since := _diverged_since(folder)) and chosen.step >= since:
        raise BadInput(
            f"{field}: the run diverged at step {since}, so its last checkpoint, of step {chosen.step}, is "
            f"ruined. Name an earlier step. {others}"
        )
    return chosen


def _diverged_since(folder: RunFolder) -> int | None:
    events = logs.read_log(folder.events, logs.is_event).lines
    endings = [each for each in events if each["type"] in (EventType.DIVERGED, EventType.FINISH)]
    since = endings[-1]["details"].get("since") if endings else None
    return since if isinstance(since, int) else None


def _scores(saved: list[Checkpoint]) -> list[Score]:
    newest = ordering.first_intact(ordering.candidates(saved), Checkpoint.read_manifest)
    return newest.loop.scores if newest else []
