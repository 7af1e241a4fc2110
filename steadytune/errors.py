"""The errors that a user meets, and help with wording them."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """A mistake in the job, its data or its volume. The message names the field and the fix.

    It is shown without a traceback, and ends a job without a restart.
    """


class RunFailed(Exception):
    """A job has given up or was stopped, for another reason than a mistake in it."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1 if word.lower() in by_lower else 3)
    if near:
        return f"Did you mean {' or '.join(by_lower[name] for name in near)}?"
    return f"Choose from: {', '.join(by_lower.values())}."
