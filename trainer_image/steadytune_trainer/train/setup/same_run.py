"""Whether a job can go on in a run folder. Both `validate` and the leader ask."""

from collections.abc import Callable

from steadytune.errors import BadInput
from steadytune.store.contents import FileId, MixedSource, TokenizedData
from steadytune.store.record import other_recipe
from steadytune_trainer.data.sources.request import FoundSource


def identify(
    source: FoundSource, was: MixedSource | TokenizedData | None, tick: Callable[[], None]
) -> FileId:
    """Of the source's files, which must be what they were."""
    origin = FileId.of_all(source.files, was.source if was else None, tick)
    if was and origin.xxh3 != was.source.xxh3:
        raise other_recipe([f"the content of {source.request.field} ({source.label}) has changed"])
    return origin


def check_length(step: int, total_steps: int) -> None:
    if step > total_steps:
        raise BadInput(
            f"spec.training: the run is already at step {step}, past the {total_steps} steps now asked for. "
            "Raise epochs or maxSteps, or choose a new folder."
        )
