"""One save on one rank, as the training thread and the writing thread share it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from steadytune.store.checkpoints import Checkpoint
from steadytune.store.manifest import LoopState


class GivenUp(Exception):
    """Training has gone on without this save."""


class StateLease:
    """The right to read the live training state. It ends before the state changes, whoever still has it."""

    def __init__(self) -> None:
        self._lock, self._ended = threading.Lock(), False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Only for copies in memory. `end` waits for this block, so it must never wait for the volume."""
        with self._lock:
            if self._ended:
                raise GivenUp
            yield

    def end(self) -> None:
        with self._lock:
            self._ended = True


@dataclass
class Save:
    serial: int
    checkpoint: Checkpoint
    loop: LoopState
    began: float = field(default_factory=time.monotonic)
    blocked_seconds: float = 0
    blocking: bool = False
    """Training waits for all of it."""
    state_ready: "torch.cuda.Event | None" = None
    lease: StateLease = field(default_factory=StateLease)
    wanted_at: float | None = None
    """Since when the optimizer has been waiting for the snapshot."""
    advanced_at: float | None = field(default_factory=time.monotonic)
    """The writer's last progress. None while it waits for other ranks, which watch their own."""
    given_up: bool = False
    receipt_posted: threading.Lock = field(default_factory=threading.Lock)
    """The first thread to take it posts the receipt. It is never released."""
    released: threading.Event = field(default_factory=threading.Event)
    """The writer needs the state no more."""
    done: threading.Event = field(default_factory=threading.Event)

    def advance(self, watched: bool = True) -> None:
        self.advanced_at = time.monotonic() if watched else None

    def check_wanted(self) -> None:
        if self.given_up:
            raise GivenUp

    def release(self) -> None:
        if self.wanted_at and not self.released.is_set():
            self.blocked_seconds += time.monotonic() - self.wanted_at
        self.released.set()
