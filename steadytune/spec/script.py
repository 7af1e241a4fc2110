"""The spec of a job that runs a user's own script."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from steadytune.spec.common import CommonSpec
from steadytune.spec.job import JobSpec
from steadytune.spec.section import Section, Text, require

MODULE_PATTERN = r"^[A-Za-z_][A-Za-z0-9_]*([.][A-Za-z_][A-Za-z0-9_]*)*$"
TRAINER_FIELDS = {
    str(field.alias): field
    for name, field in JobSpec.model_fields.items()
    if name not in CommonSpec.model_fields
}
"""Those that only the bundled trainer reads."""
FILLED_IN = {
    name: field.get_default(call_default_factory=True).plain()
    for name, field in TRAINER_FIELDS.items()
    if field.default_factory
}
"""The API server gives every job these defaults, also one with a script."""


class Script(Section):
    """A Python program that runs on every rank as under `torchrun`, in place of the bundled trainer."""

    path: Text | None = None
    """The script's file."""
    module: Annotated[str, Field(pattern=MODULE_PATTERN, max_length=1024)] | None = None
    """A module to run as with `python -m`, in place of `path`."""
    args: Annotated[list[Annotated[str, Field(max_length=8192)]], Field(max_length=512)] = []
    """Its arguments. No shell reads them."""
    resizable: bool = False
    """Whether the script can go on with another number of ranks. `minNodes` needs this."""
    allow_changes: bool = False
    """Resume from the run's state even though the script or its arguments have changed, with a warning."""

    _ONE: ClassVar = "set either path or module"
    cel: ClassVar = {"has(self.path) != has(self.module)": _ONE}

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(bool(self.path) != bool(self.module), self._ONE)
        require(not any("\0" in each for each in self.command), "a NUL character cannot be passed; remove it")
        return self

    @property
    def command(self) -> list[str]:
        """What follows `python`."""
        return [self.path, *self.args] if self.path else ["-m", str(self.module), *self.args]


def _only_for_the_trainer(name: str) -> str:
    return f"{name} is for the bundled trainer, which script replaces; remove one of the two"


def _is_unset(name: str) -> str:
    """In CEL."""
    if name not in FILLED_IN:
        return f"!has(self.{name})"
    section: Any = TRAINER_FIELDS[name].annotation
    defaults = FILLED_IN[name]
    rules = []
    for alias in (field.alias for field in section.model_fields.values()):
        field = f"self.{name}.{alias}"
        is_default = f" || {field} == {_literal(defaults[alias])}" if alias in defaults else ""
        rules.append(f"(!has({field}){is_default})")
    return " && ".join(rules)


def _literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


class ScriptSpec(CommonSpec):
    script: Script

    _FIXED_SIZE: ClassVar = (
        "a script's batch usually depends on its ranks; remove minNodes, or set script.resizable to true"
    )
    _NO_BEST: ClassVar = "steadytune does not evaluate a script's model; remove checkpoint.keepBest"
    _NO_EPOCHS: ClassVar = "steadytune counts a script's steps; use checkpoint.everySteps, not everyEpochs"
    cel: ClassVar = {
        **{_is_unset(name): _only_for_the_trainer(name) for name in TRAINER_FIELDS},
        "!has(self.minNodes) || self.minNodes >= self.nodes || self.script.resizable": _FIXED_SIZE,
        "!has(self.checkpoint.keepBest) || self.checkpoint.keepBest == 0": _NO_BEST,
        "!has(self.checkpoint.everyEpochs)": _NO_EPOCHS,
    }

    @model_validator(mode="before")
    @classmethod
    def _without_the_trainers_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name in TRAINER_FIELDS:
            if (value := given.get(name)) is not None:
                is_default = (
                    isinstance(value, dict) and FILLED_IN.get(name) == FILLED_IN.get(name, {}) | value
                )
                require(is_default, _only_for_the_trainer(name))
        return {name: value for name, value in given.items() if name not in TRAINER_FIELDS}

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.least_nodes >= self.nodes or self.script.resizable, self._FIXED_SIZE)
        require(not self.checkpoint.keep_best, self._NO_BEST)
        require(not self.checkpoint.every_epochs, self._NO_EPOCHS)
        return self
