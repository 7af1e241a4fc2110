"""The data."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from steadytune.spec.section import Section, Text, require


class Columns(Section):
    """Which fields of a row to read. Default: detected from the first row."""

    messages: Text | None = None
    """The field that holds a list of `{role, content}` turns."""
    prompt: Text | None = None
    """The field that holds the prompt."""
    completion: Text | None = None
    """The field that holds the response."""

    _SHAPE: ClassVar = "set either messages, or both prompt and completion"
    cel: ClassVar = {
        "has(self.prompt) == has(self.completion) && has(self.messages) != has(self.prompt)": _SHAPE
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(bool(self.prompt) == bool(self.completion) != bool(self.messages), self._SHAPE)
        return self


class Data(Section):
    """What to train on."""

    train: Text
    """A JSON or JSONL file."""
    eval: Text | None = None
    """A file of the same shape to measure the loss on. It is never trained on."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of `train` to hold out for evaluation, in place of `eval`."""
    columns: Columns | None = None
    train_on: Literal["responses", "all"] = "responses"
    """Which tokens count in the loss."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """Tokens per example; longer ones are cut. Default: 2048, or the model's limit if that is lower."""
    shuffle: bool = True
    """Use a new order of examples in each epoch."""

    _ONE_EVAL: ClassVar = "set eval or evalFraction, not both"
    cel: ClassVar = {"!(has(self.eval) && has(self.evalFraction))": _ONE_EVAL}

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.eval and self.eval_fraction), self._ONE_EVAL)
        return self

    @property
    def has_eval(self) -> bool:
        return bool(self.eval or self.eval_fraction)
