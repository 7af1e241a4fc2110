"""`spec.training.loss`: the user's function, and words for what goes wrong in it."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash

from steadytune.errors import BadInput, did_you_mean
from steadytune.spec import JobSpec
from steadytune.store.record import other_recipe
from steadytune.text import printable

FIELD = "spec.training.loss"
_MODULE = "steadytune_own_loss"


def load_own_loss(spec: JobSpec, root: Path, known_hash: str | None) -> "OwnLoss | None":
    """`known_hash` is that of the code that the run began with. Any other code is refused unrun."""
    return OwnLoss(spec.training.loss, root, known_hash) if spec.training.loss else None


class OwnLoss:
    def __init__(self, name: str, root: Path, known_hash: str | None) -> None:
        """It runs the file or imports the module."""
        self._name, (place, _, function) = name, name.rpartition(":")
        is_file = place.endswith(".py")
        self._path = root / place if is_file else _file_of(place)
        try:
            code = self._path.read_bytes()
        except OSError as error:
            raise BadInput(
                f"{FIELD}: cannot read {self._path} ({error.strerror}). Correct the path."
            ) from None
        self.code_hash = xxhash.xxh3_64_hexdigest(code)
        if known_hash not in (None, self.code_hash):
            raise other_recipe([f"the file that holds {FIELD} ({name}) has changed"])
        with self._blamed():
            module = self._run(code) if is_file else importlib.import_module(place)
        self._function: Any = getattr(module, function, None)
        if not callable(self._function):
            names = [each for each, value in vars(module).items() if callable(value) and each[0] != "_"]
            raise BadInput(
                f"{FIELD}: {self._path} has no function {function}. {did_you_mean(function, names)}"
            )

    def __call__(self, log_probs: Any, fields: dict[str, Any]) -> torch.Tensor:
        with self._blamed():
            loss = self._function(log_probs, fields)
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            found = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise BadInput(f"{FIELD}: {self._name} returned {found}. Return a tensor with one number.")
        return loss.reshape(()).float()

    def _run(self, code: bytes) -> ModuleType:
        """The very bytes that were hashed, and with no bytecode left on the volume."""
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(self._path)
        exec(compile(code, self._path, "exec"), vars(module))
        return module

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
            raise
        except Exception as error:  # It is a program, and can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", in line {each.lineno}" for each in frames if each.filename == str(self._path)]
            cause = printable(f"{type(error).__name__}: {error}", 400)
            raise BadInput(
                f"{FIELD}: {self._name} fails{''.join(lines[-1:])} ({cause}). Correct it."
            ) from None


def _file_of(module: str) -> Path:
    """Without importing its packages, which may import the module itself."""
    top, *inner = module.split(".")
    try:
        found = importlib.util.find_spec(top)
        for part in inner:
            places = found.submodule_search_locations if found else None
            found = PathFinder.find_spec(part, list(places)) if places else None
    except (ImportError, ValueError):
        found = None
    if not (found and found.origin and found.has_location):
        raise BadInput(
            f"{FIELD}: the module {module} is not installed. Install it in spec.image, or name a file, as in "
            "losses.py:function."
        )
    return Path(found.origin)
