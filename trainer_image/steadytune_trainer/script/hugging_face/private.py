"""All that steadytune needs of Trainer beyond its callbacks and its documented methods.

The callbacks cannot set the place in the data, and the last of a step's comes before its evaluation and its
save. A step's state is whole only where the next one's batches are fetched.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import transformers
from packaging.version import Version

OLDEST, NEWEST = (5, 17), (5, 27)
"""The releases of transformers with which this file has been tested."""
SET_AT_START = ("_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")
"""Trainer sets these from the step that it begins at. The undisturbed run's are restored."""
NOT_STATE = (
    *("train_dataset", "eval_dataset", "is_in_train"),
    "_last_loaded_step",  # TRL's note of the weights that its vLLM engine has. A new engine has none of them.
)
_WRAPPED = (
    *("_init_training_state", "_run_epoch", "get_batch_samples", "training_step", "_get_grad_norm"),
    *("_load_rng_state", "_finalize_training"),
)


class Listener(Protocol):
    resumes: bool
    """True from the start of a resumed run until its state is restored."""

    def place_to_resume(self, epochs: int, steps_per_epoch: int) -> tuple[int, int]: ...
    def begin_epoch(self, epoch: int, loader: Any, skipped: int) -> None: ...
    def between_steps(self, batches: Iterator[Any]) -> Iterator[Any]: ...
    def passed(self, inputs: Any, loss: Any) -> None: ...
    def before_pass(self) -> None: ...
    def clipped(self, norm: Any) -> None: ...
    def end(self) -> None: ...


def obstacle(trainer: Any, trial: object) -> str | None:
    """Why this call of `train` cannot be protected."""
    if not OLDEST <= Version(transformers.__version__).release[:2] <= NEWEST:
        tested = " to ".join(".".join(map(str, each)) for each in (OLDEST, NEWEST))
        return f"it is from transformers {transformers.__version__}, and steadytune is tested with {tested}"
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    reasons = {
        "it uses DeepSpeed": trainer.is_deepspeed_enabled,
        "it uses FSDP1, not FSDP2": trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2,
        "it is a trial of a hyperparameter search": trial is not None,
        "auto_find_batch_size may start its loop again": trainer.args.auto_find_batch_size,
        "its loader gives the batches in no fixed order": not getattr(
            trainer.args, "dataloader_in_order", True
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@contextmanager
def listening(trainer: Any, listener: Listener) -> Iterator[None]:
    """Wraps the methods on the instance, so around whatever a subclass makes of them."""
    stock: dict[str, Callable[..., Any]] = {name: getattr(trainer, name) for name in _WRAPPED}
    own = {name: vars(trainer)[name] for name in _WRAPPED if name in vars(trainer)}

    def _init_training_state(steps: int, steps_per_epoch: int, epochs: int, *rest: Any) -> tuple[int, int]:
        place: tuple[int, int] = stock["_init_training_state"](steps, steps_per_epoch, epochs, *rest)
        return listener.place_to_resume(epochs, steps_per_epoch) if listener.resumes else place

    def _run_epoch(**arguments: Any) -> None:
        if listener.resumes:  # Only with some checkpoint does it count the epoch's steps from the right one.
            arguments["resume_from_checkpoint"] = ""
        is_resumed = arguments["resume_from_checkpoint"] is not None
        is_first = is_resumed and arguments["epoch"] == arguments["epochs_trained"]
        skipped = arguments["steps_trained_in_current_epoch"] if is_first else 0
        listener.begin_epoch(arguments["epoch"], arguments["train_dataloader"], skipped)
        stock["_run_epoch"](**arguments)

    def get_batch_samples(batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return stock["get_batch_samples"](listener.between_steps(batches), *args, **kwargs)

    def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        listener.before_pass()
        shown = dict(inputs) if hasattr(inputs, "keys") else {}  # A subclass may take items out.
        loss = stock["training_step"](model, inputs, *args, **kwargs)
        listener.passed(shown, loss)
        return loss

    def _get_grad_norm(*args: Any, **kwargs: Any) -> Any:
        listener.clipped(norm := stock["_get_grad_norm"](*args, **kwargs))
        return norm

    def _load_rng_state(checkpoint: str) -> None:
        if checkpoint:
            stock["_load_rng_state"](checkpoint)

    def _finalize_training(*args: Any, **kwargs: Any) -> Any:
        listener.end()
        return stock["_finalize_training"](*args, **kwargs)

    wrappers = (
        *(_init_training_state, _run_epoch, get_batch_samples, training_step, _get_grad_norm),
        *(_load_rng_state, _finalize_training),
    )
    vars(trainer).update(zip(_WRAPPED, wrappers, strict=True))
    try:
        yield
    finally:
        for name in _WRAPPED:
            del vars(trainer)[name]
        vars(trainer).update(own)
