"""Tells from a run's own history when its training has gone wrong. Pure, so every rank finds the same."""

from statistics import median

from steadytune.status.job import Trouble
from steadytune.store.manifest import Alarm, Health, Score

WINDOW_STEPS, SETTLED_STEPS, CALM_STEPS = 32, 10, 10
KEPT_ALARMS = 3
"""The first and the latest, up to so many in all, keep a checkpoint from before them."""


def observe(health: Health, step: int, loss: float, gradient_norm: float) -> list[Alarm]:
    """Updates `health`, and returns the alarms that begin with this step."""
    health.first = health.first or Score(step=step, loss=loss)
    health.worse_since = (health.worse_since or step) if is_far_worse(loss, health.first) else None
    spikes, usual = _is_spike(health, loss), median(health.losses or [loss])
    if not spikes:  # Or a run that stays broken would soon count as usual.
        health.losses = [*health.losses, loss][-WINDOW_STEPS:]
        if len(health.losses) >= SETTLED_STEPS:
            health.lowest = min(median(health.losses), usual if health.lowest is None else health.lowest)
    begun = []
    for kind, holds in ((Trouble.LOSS_SPIKE, spikes), (Trouble.ZERO_GRADIENT, gradient_norm == 0)):
        if holds and (alarm := current(health, kind, step - 1)):
            alarm.last_step = step
        elif holds:
            begun.append(Alarm(kind=kind, step=step, last_step=step, loss=loss, usual=usual))
    alarms = [*health.alarms, *begun]
    health.alarms = alarms[:1] + alarms[1:][1 - KEPT_ALARMS :]
    return begun


def is_far_worse(loss: float, first: Score) -> bool:
    """By half, and by 2: a token is then over seven times less likely. A NaN is far worse too."""
    return not loss <= first.loss + max(2, abs(first.loss) / 2)


def current(health: Health, kind: Trouble, step: int) -> Alarm | None:
    """One lasts until so many steps in a row have been calm."""
    found = (each for each in health.alarms if each.kind == kind and step - each.last_step < CALM_STEPS)
    return next(found, None)


def _is_spike(health: Health, loss: float) -> bool:
    """A small batch's loss is noisy, so the margin follows the noise that the run has shown."""
    if not (losses := health.losses):
        return False
    if len(losses) < SETTLED_STEPS:
        start = median(losses[:3])
        return loss > start + abs(start) + 3
    usual = median(losses)
    jumps = loss > usual + max(1, abs(usual) / 2, 4 * (max(losses) - usual))
    lowest = usual if health.lowest is None else health.lowest
    return jumps or min(*losses[-4:], loss) > lowest + abs(lowest) + 1
