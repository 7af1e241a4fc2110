"""Where metrics go besides `metrics.jsonl`."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from steadytune.spec.section import SecretKey, Section, Text, require

_WITH_PASSWORD = "://[^/]*:[^/]*@"


class Wandb(Section):
    """Send metrics to Weights & Biases. It needs the `wandb` package."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] = "steadytune"
    """The project, which is created if it is missing."""
    entity: Text | None = None
    """The team or user. Default: the API key's default entity."""
    name: Text | None = None
    """The run's name. Default: the run folder's name."""
    key_secret: SecretKey | None = None


class Mlflow(Section):
    """Send metrics to MLflow. It needs the `mlflow-skinny` or `mlflow` package."""

    uri: Text | None = None
    """A tracking server's address, or a folder for a local store. Default: `MLFLOW_TRACKING_URI`."""
    experiment: Text = "steadytune"
    """The experiment, which is created if it is missing."""
    name: Text | None = None
    """The run's name. Default: the run folder's name."""
    token_secret: SecretKey | None = None
    username: Text | None = None
    """For basic authentication, with `passwordSecret`."""
    password_secret: SecretKey | None = None

    _NO_PASSWORD: ClassVar = (
        "uri must hold no password, as the spec is stored; use username and passwordSecret"
    )
    _PAIR: ClassVar = "passwordSecret needs username; add it"
    cel: ClassVar = {
        f"!has(self.uri) || !self.uri.matches('{_WITH_PASSWORD}')": _NO_PASSWORD,
        "!has(self.passwordSecret) || has(self.username)": _PAIR,
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not re.search(_WITH_PASSWORD, self.uri or ""), self._NO_PASSWORD)
        require(not self.password_secret or self.username, self._PAIR)
        return self


class Tracking(Section):
    """Where to send metrics, besides `metrics.jsonl`. No tracker can stop training."""

    tensorboard: bool = True
    """Write event files to `tensorboard/` in the run folder."""
    wandb: Wandb | None = None
    mlflow: Mlflow | None = None
