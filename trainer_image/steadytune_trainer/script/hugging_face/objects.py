"""What there is to restore of a Trainer: its models, its optimizer, its own state and its callbacks'."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers.trainer_callback import ExportableState

from steadytune_trainer.runtime.slices import local
from steadytune_trainer.script.hugging_face import private
from steadytune_trainer.script.state import generators
from steadytune_trainer.script.state.objects import Module, Optimizer, Stateful, stateful
from steadytune_trainer.script.state.sharing import checksum
from steadytune_trainer.script.state.values import Reference, Unstorable, Writer, check_plain

PROGRESS = "progress"
# The other fields of TrainerState follow from the arguments.
_PROGRESS_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", "best_metric"),
    *("best_global_step", "best_model_checkpoint", "stateful_callbacks"),
)
_WITH_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, *generators.TYPES)
_MOST_ITEMS = 10_000
"""A container that begins with more is taken for data, which does not change."""


class Progress(Stateful):
    def state(self) -> Any:
        fields = (each.name for each in dataclasses.fields(self.target.state))
        return {name: getattr(self.target.state, name) for name in fields if name in _PROGRESS_FIELDS}

    def load(self, state: Any) -> None:
        vars(self.target.state).update(state)


class Attributes(Stateful):
    """Those of a trainer or a callback that training has changed, such as a rollout and its counter."""

    def __init__(self, target: object, always: Collection[str], on_lost: Callable[[str], None]) -> None:
        """`on_lost` is told of each that has changed and cannot be stored."""
        super().__init__(target)
        self._changed, self._on_lost = set(always), on_lost
        sizes = {name: len(each) for name, each in vars(target).items() if type(each) in (list, tuple, dict)}
        self._left_out = {*private.NOT_STATE, *(name for name in sizes if sizes[name] > _MOST_ITEMS)}
        self._at_start = {name: _mark(name, value) for name, value in self._attributes()}

    def state(self) -> Any:
        state = {}
        for name, value in self._attributes():
            mark = _mark(name, value)
            if name in self._changed or mark != self._at_start.get(name):
                if isinstance(mark, bytes):
                    state[name] = value
                    self._changed.add(name)
                else:
                    self._left_out.add(name)
                    self._on_lost(name)
        return state

    def state_before_training(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        self._changed |= state.keys()
        for name, value in state.items():
            vars(self.target)[name] = _into(vars(self.target).get(name), value)

    def _attributes(self) -> Iterator[tuple[str, object]]:
        return ((name, value) for name, value in vars(self.target).items() if name not in self._left_out)


def _mark(name: str, value: object) -> bytes | int:
    """What changes with the value. Of one that cannot be stored, only its identity."""

    def summarize(path: str, tensor: torch.Tensor) -> Reference:
        if isinstance(tensor, nn.Parameter):  # It is a model's, and a copy would not be.
            raise Unstorable(path, "a weight")
        check_plain(path, local(tensor))
        return {"checksum": checksum(tensor)}

    with suppress(Unstorable, RecursionError):
        writer = Writer(summarize)
        return writer.finish(writer.encode(name, value))
    return id(value)


def _into(live: Any, saved: Any) -> Any:
    """Fills a container in place. Others may hold it too, and its factory may be a function."""
    if type(live) is not type(saved) or not isinstance(live, dict | list | deque):
        return saved
    if isinstance(live, dict):
        merged = {key: _into(live.get(key), value) for key, value in saved.items()}
        live.clear()
        live.update(merged)
    else:
        live.clear()
        live.extend(saved)
    return live


def of_trainer(trainer: Any, warn: Callable[[str], None]) -> dict[str, Stateful]:
    model = Module(trainer.model_wrapped, _base_of(trainer.accelerator.unwrap_model(trainer.model)))
    objects: dict[str, Stateful] = {
        "model": model,
        "optimizer": Optimizer(trainer.optimizer),
        "scheduler": stateful("scheduler", trainer.lr_scheduler),
        PROGRESS: Progress(trainer),
        "trainer": Attributes(trainer, private.SET_AT_START, lambda _: None),
    }
    if trainer.accelerator.scaler:
        objects["scaler"] = Stateful(trainer.accelerator.scaler)
    holders = {"trainer": trainer}
    for callback in filter(_has_own_state, trainer.callback_handler.callbacks):
        name = type(callback).__name__
        while name in holders:
            name += "+"
        holders[name] = callback

        def on_lost(attribute: str, name: str = name) -> None:
            warn(f"{name}.{attribute} cannot be stored without a pickle, so a restart does not restore it.")

        objects[name] = Attributes(callback, (), on_lost)

    known = {id(each) for each in (trainer.optimizer, trainer.optimizer.optimizer, trainer.lr_scheduler)}
    known |= set(map(id, model.target.parameters()))
    for owner, holder in holders.items():
        for name, value in vars(holder).items():
            if isinstance(value, nn.Module) and (weights := set(map(id, value.parameters())) - known):
                known |= weights  # Such as a reference, a teacher or an average.
                objects[f"{owner}.{name}"] = Module(value, lambda _: True, trains=False)
            elif isinstance(value, _WITH_STATE) and id(value) not in known:
                known.add(id(value))
                objects[f"{owner}.{name}"] = stateful(name, value)
    return objects


def _has_own_state(callback: object) -> bool:
    """The rest of transformers' own only show or send what happens, and must do so afresh."""
    return isinstance(callback, ExportableState) or not type(callback).__module__.startswith("transformers.")


def _base_of(model: nn.Module) -> Callable[[str], bool]:
    """Tells what belongs to the base of a PEFT model, and to none of its adapters."""
    adapters = set(getattr(model, "peft_config", ()))
    return lambda name: bool(adapters) and adapters.isdisjoint(name.split("."))
