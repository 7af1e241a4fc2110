"""Wraps `Trainer.train` as soon as the script has imported it. A script without it pays for no import."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from steadytune_trainer.script.run import ScriptRun

_MODULE = "transformers.trainer"


def protect_trainers(run: ScriptRun) -> None:
    def wrap(module: ModuleType) -> None:
        stock = module.Trainer.train

        @wraps(stock)
        def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from steadytune_trainer.script.hugging_face import training

            return training.train(run, trainer, stock, *args, **kwargs)

        module.Trainer.train = train

    if _MODULE in sys.modules:
        wrap(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport(wrap))


class _AfterImport:
    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
