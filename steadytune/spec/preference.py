"""Training on pairs of a chosen and a rejected response."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from steadytune.spec.section import Section, require


class Preference(Section):
    """Train on pairs of a chosen and a rejected response. Leave this out for supervised fine-tuning."""

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """`dpo` and `ipo` compare the model with the run's starting point. The others need no reference."""
    beta: Annotated[float, Field(gt=0)] | None = None
    """The scale of the rewards, and ORPO's weight of the odds ratio. Default: 2 with `simpo`, else 0.1."""
    margin: Annotated[float, Field(ge=0)] | None = None
    """SimPO's target margin, gamma. Default: 0.5."""
    length_normalized: bool = False
    """With `dpo` or `ipo`, average a response's log-probabilities instead of adding them up."""

    _MARGIN: ClassVar = "only simpo has a margin; remove it or set loss: simpo"
    _NORMALIZED: ClassVar = "simpo and orpo always average over a response; remove lengthNormalized"
    cel: ClassVar = {
        "!has(self.margin) || self.loss == 'simpo'": _MARGIN,
        "!self.lengthNormalized || self.loss in ['dpo', 'ipo']": _NORMALIZED,
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.margin is None or self.loss == "simpo", self._MARGIN)
        require(not self.length_normalized or self.needs_reference, self._NORMALIZED)
        return self

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("dpo", "ipo")

    @property
    def beta_or_default(self) -> float:
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)

    @property
    def margin_or_default(self) -> float:
        default = 0.5 if self.loss == "simpo" else 0.0
        return default if self.margin is None else self.margin
