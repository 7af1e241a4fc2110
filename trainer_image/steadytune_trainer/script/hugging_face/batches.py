"""The place in a Trainer's data: how it is noted, and how a new loader is brought to it.

A loader has no state to save, so it is replayed. It draws its order at the epoch's start, and it collates
one batch ahead. Both may use any generator, so the generators are noted at the start and at the last fetches.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
import xxhash
from accelerate import skip_first_batches

from steadytune_trainer.script.state import generators
from steadytune_trainer.script.state.objects import Stateful
from steadytune_trainer.script.state.values import bytes_of

# The batch ahead must be collated as it was, and the one before it too, which shows that the replay is right.
NOTED_FETCHES = 2
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "data_collator")


class Batches(Stateful):
    def __init__(self) -> None:
        self.epoch = self.taken = 0
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._at_epoch_start: dict[str, Any] = {}
        self._at_fetches: deque[dict[str, Any]] = deque(maxlen=NOTED_FETCHES)
        self._fetches = 0
        """Fewer than `taken` if Trainer has skipped some, to resume from a checkpoint of the script's."""
        self._last: Any = None
        self._stored: dict[str, Any] = {}

    def begin_epoch(self, epoch: int, loader: Any, skipped: int) -> None:
        self.epoch, self.taken, self._loader, self._iterator = epoch, skipped, loader, None
        self._fetches, self._last = 0, None
        self._at_fetches.clear()
        self._at_epoch_start = self._generators()

    def end_training(self) -> None:
        """A run that is made longer goes on with the next epoch, if this one is used up."""
        if hasattr(self._loader.dataset, "__len__") and self.taken >= len(self._loader):
            self.begin_epoch(self.epoch + 1, self._loader, 0)

    def follow(self, batches: Iterator[Any]) -> Self:
        """Returns the iterator for Trainer to use: a replayed one if there is one, else `batches`."""
        self._iterator = batches if self._iterator is None else self._iterator
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        assert self._iterator is not None
        before = self._generators()
        batch = next(self._iterator)
        self._at_fetches.append(before)
        self.taken, self._fetches, self._last = self.taken + 1, self._fetches + 1, _outline(batch)
        return batch

    def state(self) -> Any:
        return self._stored or {
            "epoch": self.epoch,
            "taken": self.taken,
            "fetches": self._fetches,
            "last": _digest(self._last),
            "atEpochStart": self._at_epoch_start,
            "atFetches": list(self._at_fetches),
            "now": self._generators(),
        }

    def state_before_training(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        self._stored = state

    def replay(self, on_any_rank: Callable[[bool], bool], on_progress: Callable[[], None]) -> bool:
        """Returns whether the last batch is the same as before. All ranks must call it."""
        stored = self._stored
        if self.epoch:
            self._start_persistent_workers()
        skipped = stored["taken"] - min(stored["fetches"], NOTED_FETCHES + 1)
        is_same = not on_any_rank(not self._replay(skipped, on_progress))
        # A loader's own workers have generators that only a replay of every batch brings to their place.
        if not is_same and stored["fetches"] > NOTED_FETCHES + 1:
            is_same = not on_any_rank(not self._replay(stored["taken"] - stored["fetches"], on_progress))
        self._start_persistent_workers()
        self._at_epoch_start, self._fetches = stored["atEpochStart"], stored["fetches"]
        self._set_generators(stored["now"])
        self.forget_stored()
        return is_same

    def forget_stored(self) -> None:
        self._stored = {}

    def _start_persistent_workers(self) -> None:
        """Their start draws from torch's generator, which an undisturbed run does only in its first epoch."""
        for part in _parts(self._loader).values():
            fields = getattr(part, "__dict__", {})
            if fields.get("persistent_workers") and fields.get("_iterator", True) is None:
                torch.utils.data.DataLoader.__iter__(part)

    def _replay(self, skipped: int, on_progress: Callable[[], None]) -> bool:
        stored, loader = self._stored, self._loader
        for part in _parts(loader).values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        self._set_generators(stored["atEpochStart"])
        self._iterator = iter(skip_first_batches(loader, skipped) if skipped else loader)
        self.taken = skipped
        noted = dict(enumerate(stored["atFetches"], stored["taken"] - len(stored["atFetches"])))
        while self.taken < stored["taken"]:
            if self.taken in noted:
                self._set_generators(noted[self.taken])
            if next(self, self) is self:
                return False
            on_progress()
        return bool(_digest(self._last) == stored["last"])

    def _generators(self) -> dict[str, Any]:
        own = {
            (path, name): generators.state_of(value)
            for path, part in _parts(self._loader).items()
            for name, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, generators.TYPES)
        }
        return {"global": generators.global_states(), "loader": own}

    def _set_generators(self, states: dict[str, Any]) -> None:
        generators.set_global_states(states["global"])
        parts = _parts(self._loader)
        for (path, name), state in states["loader"].items():
            if path in parts and getattr(parts[path], name, None) is None and torch.is_tensor(state):
                setattr(parts[path], name, torch.Generator())  # It makes its own at its first use.
            if (generator := getattr(parts.get(path), name, None)) is not None:
                generators.set_state(generator, state)


def _parts(loader: object) -> dict[str, Any]:
    """The loader with its samplers, its data set and its collator, by their paths."""
    found: dict[str, Any] = {}
    waiting = [("", loader)]
    while waiting:
        path, part = waiting.pop()
        if not any(part is each for each in found.values()):
            found[path] = part
            inner = getattr(part, "__dict__", {})
            waiting += [(f"{path}.{name}", inner[name]) for name in _PARTS if inner.get(name) is not None]
    return found


def _outline(batch: Any) -> Any:
    """A copy of its containers, which a trainer may change. To hash each batch would stall a GPU."""
    if isinstance(batch, Mapping):
        return [[str(name), _outline(batch[name])] for name in sorted(batch, key=str)]
    return list(map(_outline, batch)) if isinstance(batch, list | tuple) else batch


def _digest(outline: Any) -> str:
    if isinstance(outline, list):
        return xxhash.xxh3_64_hexdigest("".join(map(_digest, outline)).encode())
    if isinstance(outline, torch.Tensor):
        return xxhash.xxh3_64_hexdigest(bytes_of(outline).cpu().numpy().data)
    if isinstance(outline, np.ndarray) and not outline.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(outline.tobytes())
    return ascii(outline) if isinstance(outline, str | bytes | int | float) else ""
