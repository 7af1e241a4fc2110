"""Which checkpoints to keep, and how to remove the rest."""

import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from steadytune import spec
from steadytune.spec.saving import Checkpointing
from steadytune.store import checkpoints, files
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import Score, best_first


def must_keep(step: int, scores: list[Score], job: spec.CommonSpec) -> bool:
    """Whether the job is to have a checkpoint of that very step, for which no later one can stand in."""
    every = job.checkpoint.keep_every_steps
    was_evaluated = bool(scores) and step <= scores[-1].step  # The loop asks at every step.
    best = [score.step for score in best_first(scores)[: job.keep_best]] if was_evaluated else []
    return job.checkpoint.enabled and (step in best or bool(every and step % every == 0))


def surplus(
    places: Collection[Checkpoint],
    good: Collection[Checkpoint],
    newest: Checkpoint,
    policy: Checkpointing,
    ranking: Sequence[int] = (),
    alarms: Sequence[int] = (),
) -> list[Checkpoint]:
    """What may go, now that `newest` is committed. Nothing at or above it ever does, nor a good one of a
    later step.

    `ranking` is the evaluated steps, best first. `alarms` are steps that went wrong. Their cause may be the
    update of the step before, so the last checkpoint before each of the two stays.
    """
    # A step that was redone is there twice; one past `newest` is from an attempt that was left behind.
    by_step = {
        each.step: each
        for each in sorted([*good, newest])
        if each.order <= newest.order and each.step <= newest.step
    }
    steps = sorted(by_step)
    kept = set(steps[-policy.keep_last :])
    kept |= set([step for step in ranking if step in by_step][: policy.keep_best or 0])
    if policy.keep_every_steps:
        kept |= {step for step in steps if step and step % policy.keep_every_steps == 0}
    for bad in {each - back for each in alarms for back in (0, 1)}:
        kept |= set([step for step in steps if step < bad][-1:])
    kept |= _spread([step for step in steps if step not in kept], kept, policy.keep_spread or 0)
    spared = {by_step[step] for step in kept} | {each for each in good if each.step > newest.step}
    return sorted(each for each in places if each < newest and each not in spared)


def _spread(steps: list[int], kept: set[int], count: int) -> set[int]:
    """Drops the step whose loss leaves the smallest gap, until so many are left."""
    left = set(steps) if count else set()
    while len(left) > count:
        line = sorted({0, *left, *kept})
        gaps = {step: after - before for before, step, after in zip(line, line[1:], line[2:], strict=False)}
        left.remove(min(left, key=lambda step: (gaps.get(step, 0), -step)))
    return left


def prune(
    claim: Claim,
    newest: Checkpoint,
    policy: Checkpointing,
    on_progress: Callable[[], None] = lambda: None,
    ranking: Sequence[int] = (),
    alarms: Sequence[int] = (),
) -> None:
    with suppress(OSError):  # The next commit tries again.
        places = checkpoints.places(claim.folder)
        good = [each for each in places if each.is_committed() and not each.known_damage()]
        for checkpoint in surplus(places, good, newest, policy, ranking, alarms):
            claim.check()
            remove(checkpoint)
            on_progress()


def remove(checkpoint: Checkpoint) -> None:
    """The manifest goes first, so that a half-removed checkpoint is none.

    What will not go, such as a file that an NFS client still has open, is left for the next time.
    """
    with suppress(OSError):
        (checkpoint.path / checkpoints.MANIFEST).unlink(missing_ok=True)
        files.sync(checkpoint.path)
        shutil.rmtree(checkpoint.path, ignore_errors=True)
