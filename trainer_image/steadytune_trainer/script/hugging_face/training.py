"""One call of `Trainer.train`, under protection where that is possible."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from steadytune.errors import BadInput
from steadytune.protocol import WorkerPhase
from steadytune_trainer.script.hugging_face import objects, private
from steadytune_trainer.script.hugging_face.batches import Batches
from steadytune_trainer.script.hugging_face.lines import Lines
from steadytune_trainer.script.protection import Protection
from steadytune_trainer.script.run import ScriptRun
from steadytune_trainer.script.state.live import CannotStore
from steadytune_trainer.script.state.objects import Dictionary

_CALL, _BATCHES = "call", "batches"


def train(run: ScriptRun, trainer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(trainer, *args, **kwargs)
    if run.is_claimed:
        _unprotected(run, "only a script's first training loop can be told from its others")
        return stock(*call.args, **call.kwargs)
    run.is_claimed, protection = True, Protection(run)
    stored = protection.stored

    identity = _identity(trainer, with_line=not run.spec.script.allow_changes)
    before = stored.peek(_CALL) if stored and _CALL in stored.kinds else None
    reason = private.obstacle(trainer, call.arguments.get("trial"))
    if stored and (reason or before is None):
        raise BadInput(
            f"The run has the state of step {protection.step}, which this Trainer cannot take, as "
            f"{reason or 'it is of another loop'}. Undo that change, or start afresh in a new folder."
        )
    # A script may skip a stage that it has finished, and so come to another call first.
    if before and run.group.any(before["isOver"] and any(before[key] != identity[key] for key in identity)):
        reason = "the run's state is of another call of train, which has finished"
    if reason:
        _unprotected(run, reason)
        return stock(*call.args, **call.kwargs)

    if stored:  # Ours is exact, so the script's own checkpoint need not be read.
        call.arguments["resume_from_checkpoint"] = None
    training = _Training(run, trainer, protection, _identity(trainer, with_line=True))
    trainer.add_callback(training.lines)
    try:
        with private.listening(trainer, training):
            return stock(*call.args, **call.kwargs)
    finally:
        trainer.remove_callback(training.lines)


def _identity(trainer: Any, with_line: bool) -> dict[str, Any]:
    frame, lines = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        lines += [frame.f_lineno] if frame.f_globals.get("__name__") == "__main__" else []
    place = {"lines": lines[:-2]} if with_line else {}  # The last two are the worker's own.
    return {"class": type(trainer).__name__, "output": str(trainer.args.output_dir)} | place


def _unprotected(run: ScriptRun, reason: str) -> None:
    run.announce_unprotected()
    run.warn(
        f"steadytune cannot keep the state of this Trainer: {reason}. After a failure it runs the script "
        "again, which then has to resume from its own checkpoints."
    )


class _Training:
    """It restores at the very line at which it saves. So what Trainer and the callbacks do on their way
    there, such as beginning the epoch a second time, is overwritten."""

    def __init__(self, run: ScriptRun, trainer: Any, protection: Protection, call: dict[str, Any]) -> None:
        self._run, self._trainer, self._protection = run, trainer, protection
        self.lines, self._batches, self._call = Lines(run.link), Batches(), call | {"isOver": False}
        self.resumes = protection.stored is not None
        self._has_begun = self._has_given_up = False
        self._arguments = {
            name: getattr(trainer.args, name) for name in ("eval_on_start", "ignore_data_skip")
        }
        if self.resumes:
            vars(trainer.args).update(dict.fromkeys(self._arguments, False))

    def place_to_resume(self, epochs: int, steps_per_epoch: int) -> tuple[int, int]:
        """Returns the epoch, and the batches of it that are done."""
        trainer, stored, step = self._trainer, self._protection.stored, self._protection.step
        assert stored
        objects.Progress(trainer).load(stored.peek(objects.PROGRESS))
        call, place = stored.peek(_CALL), stored.peek(_BATCHES)
        if step >= trainer.state.max_steps or (call["isOver"] and step < call["steps"]):
            return epochs, 0
        if self._protection.is_resized:  # As Trainer itself would count.
            epoch, steps = divmod(step, steps_per_epoch)
            return epoch, steps * trainer.args.gradient_accumulation_steps
        return place["epoch"], place["taken"]

    def begin_epoch(self, epoch: int, loader: Any, skipped: int) -> None:
        self._batches.begin_epoch(epoch, loader, skipped)

    def between_steps(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            if not (self._has_begun or self._has_given_up):
                self._begin(replays=True)
            elif self._has_stepped():
                self._protection.end_step(self.lines.end_step(self._run.group))
        except CannotStore as error:
            self._give_up(str(error))
        if not self._has_given_up:
            self._protection.begin_step()
            self.lines.begin_step()
        return self._batches.follow(batches)

    def before_pass(self) -> None:
        if not (self._has_begun or self._has_given_up):
            self._give_up("it has a training loop of its own")

    def passed(self, inputs: Any, loss: Any) -> None:
        self.lines.add_pass(inputs, loss)

    def clipped(self, norm: Any) -> None:
        self.lines.add_norm(norm)

    def end(self) -> None:
        try:
            if self.resumes:
                self._begin(replays=False)
            elif self._has_stepped():
                self._protection.log(self.lines.end_step(self._run.group))
                self._batches.end_training()
            if self._has_begun and not self._has_given_up:
                self._call |= {"isOver": True, "steps": self._trainer.state.max_steps}
                self._protection.finish()
        except CannotStore as error:
            self._give_up(str(error))

    def _has_stepped(self) -> bool:
        is_followed = self._has_begun and not self._has_given_up
        return is_followed and self._trainer.state.global_step > self._protection.step

    def _begin(self, *, replays: bool) -> None:
        trainer, protection, call = self._trainer, self._protection, dict(self._call)
        vars(trainer.args).update(self._arguments)
        own = {_CALL: Dictionary(self._call), _BATCHES: self._batches}
        trainer.remove_callback(self.lines)
        protection.restore(objects.of_trainer(trainer, self._run.warn) | own)
        trainer.add_callback(self.lines)
        self._call.update(call)
        if self.resumes and replays:
            self._replay()
        protection.step, self.resumes = trainer.state.global_step, False
        protection.begin(trainer.state.max_steps, type(trainer).__name__)
        self._has_begun = True

    def _replay(self) -> None:
        run = self._run
        if self._protection.is_resized:
            self._batches.forget_stored()
            run.warn("With another number of ranks the batches differ, so examples may repeat or be missed.")
            return
        run.link.enter(WorkerPhase.LOADING, "Finding the place in the data.")
        if self._batches.replay(run.group.any, run.link.tick):
            return
        problem = f"The script's data loader does not give the batch of step {self._protection.step} again."
        if not run.spec.script.allow_changes:
            raise BadInput(
                f"{problem} Its data has changed, or it draws from a generator that has no seed. Restore "
                "the data, or write `allowChanges: true` under spec.script to take the batches as they come."
            )
        run.warn(f"{problem} The run goes on, as spec.script.allowChanges says.")

    def _give_up(self, reason: str) -> None:
        if self.resumes:
            raise BadInput(
                f"The run has the state of step {self._protection.step}, which this Trainer cannot take, as "
                f"{reason}. Undo that change, or start afresh in a new folder."
            )
        self._has_given_up = True
        _unprotected(self._run, reason)
        self._run.let_run()
