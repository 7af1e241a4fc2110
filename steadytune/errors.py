"""The errors that a user meets, and help with wording them."""

import difflib
from collections.abc import Iterable

from steadytune.text import printable


class UserError(Exception):
    """An error that is shown without a traceback, and ends a job without a restart.

    Each argument is one line of its message. A line break within one, as in a file's name, is escaped.
    """

    def __str__(self) -> str:
        return "\n".join(printable(str(line)) for line in self.args)


class BadInput(UserError):
    """A mistake in the job, its data or its volume. The message names the field and the fix."""


class Diverged(UserError):
    """The model has become far worse than it began. The message has the lines that go back."""


class RunFailed(Exception):
    """A job has given up or was stopped, for another reason than a mistake in it."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1 if word.lower() in by_lower else 3)
    if near:
        return f"Did you mean {' or '.join(by_lower[name] for name in near)}?"
    return f"Choose from: {', '.join(by_lower.values())}."
