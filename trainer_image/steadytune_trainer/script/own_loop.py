"""What `steadytune.protect` returns within a job."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, SupportsFloat

import torch

from steadytune.errors import BadInput
from steadytune.protection import Protected
from steadytune_trainer.script.protection import Protection
from steadytune_trainer.script.run import ScriptRun
from steadytune_trainer.script.state.live import CannotStore
from steadytune_trainer.script.state.objects import stateful
from steadytune_trainer.script.state.values import Unstorable


class OwnLoop(Protected):
    def __init__(self, run: ScriptRun, objects: dict[str, Any]) -> None:
        if run.is_claimed:
            raise BadInput(
                "steadytune.protect: the script has a protected loop already. Name all objects in one call."
            )
        run.is_claimed, self._run = True, run
        self._line: dict[str, float] | None = None
        self._has_begun = self._has_updated = self._has_warned = False
        self._protection = Protection(run)
        try:
            given = {name: each for name, each in objects.items() if each is not None}
            self._protection.restore({name: stateful(name, each) for name, each in given.items()})
        except (CannotStore, Unstorable) as error:
            raise _refusal(error) from None
        self.step = self._protection.step
        self._optimizers = [each for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
        for optimizer in self._optimizers:
            getattr(optimizer, "optimizer", optimizer).register_step_post_hook(self._note_update)

    def steps(self, total: int) -> Iterator[int]:
        if self._has_begun:
            raise BadInput("run.steps is called twice. Call it once, with the steps of all epochs together.")
        if not isinstance(total, Integral) or total < 0:
            raise BadInput(f"run.steps takes the number of steps in all, not {total!r:.80}.")
        self._has_begun = True
        return self._steps(int(total))

    def log(self, **values: SupportsFloat) -> None:
        if reserved := values.keys() & {"step", "time", "samples"}:
            raise BadInput(f"run.log: the name {min(reserved)} is steadytune's own. Choose another.")
        numbers = {name: _number(name, value) for name, value in values.items()}
        self._run.link.tick()
        if self._line is not None:
            self._line |= numbers
        elif not self._has_warned:
            self._has_warned = True
            self._run.warn(
                "run.log is called outside run.steps. Those values belong to no step, and are dropped."
            )

    def _steps(self, total: int) -> Iterator[int]:
        protection = self._protection
        try:
            protection.begin(total, "the script's loop")
            while protection.step < total:
                self.step, self._line, self._has_updated = protection.step + 1, {}, False
                protection.begin_step()
                yield self.step
                line, self._line = self._line, None
                if self.step < total:
                    protection.end_step(line, is_whole=self._has_updated or not self._has_gradients())
                else:
                    protection.log(line)
            protection.finish()
        except CannotStore as error:
            raise _refusal(error) from None
        except GeneratorExit:
            # A `break` and an error look alike from here, so the step is not kept and no rank is waited for.
            if self._line:
                protection.log(self._line)
            self._line = None
            protection.leave()

    def _note_update(self, *_: object) -> None:
        self._has_updated = True

    def _has_gradients(self) -> bool:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return any(weight.grad is not None for group in groups for weight in group["params"])


def _number(name: str, value: Any) -> float:
    try:
        value = value.item() if hasattr(value, "item") else value
    except (RuntimeError, ValueError):
        value = None
    if not isinstance(value, int | float):
        raise BadInput(f"run.log: {name} is not one number. Log a float, or a tensor with one element.")
    return value + 0  # True becomes 1.


def _refusal(error: Exception) -> BadInput:
    return BadInput(
        f"steadytune.protect: {error}. Leave it out, or give it a state_dict of tensors, arrays, numbers, "
        "text, lists and dicts."
    )
