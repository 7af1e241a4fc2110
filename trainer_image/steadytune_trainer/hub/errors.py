"""The errors of fetching a model or a data set. Workers and commands import them at no cost."""

from steadytune.errors import BadInput


class BadModel(BadInput):
    """A model cannot be had or loaded. It keeps the `problem` for those who name a model in another field."""

    def __init__(self, problem: str, field: str = "spec.model.name") -> None:
        super().__init__(f"{field}: {problem}")
        self.problem = problem


class Unavailable(OSError):
    """The hub did not answer, or not well, for as long as we waited. That may pass.

    The message names the cause and the fix, and is shown as it is. Unlike a volume fault, it has no `errno`.
    """
