"""Each pair's log-probabilities at the run's starting point. Kept with the run, they spare a second model.

The file holds a hash, and then two floats for each pair that is done: those to train on, then those held out.
"""

import time
from contextlib import suppress

import numpy as np
import xxhash
from numpy.typing import NDArray

from steadytune.events import EventType
from steadytune.protocol import WorkerPhase
from steadytune.records import digest
from steadytune.store import files
from steadytune.store.record import RunRecord
from steadytune.units import show_seconds
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.trainer import Trainer

KEEP_SECONDS = 10
WRITING_SHARE = 0.05
_HASH_BYTES = 8
_ACTIVITY = "Computing the reference log-probabilities"


class Reference:
    """Every method is collective."""

    def __init__(self, context: Context, record: RunRecord, parts: list[Tokens]) -> None:
        self._parts, self._claim, self._group, self._link = parts, context.claim, context.group, context.link
        held_out = record.eval and record.eval.fingerprint
        self._seed = int(digest([record.fingerprints.recipe, held_out, record.started_from]), 16)
        self._values = np.zeros((sum(map(len, parts)), 2), "<f4")
        known = self._group.from_leader(self._read)
        self._values[: len(known)], self._done = known, len(known)
        self._next_write = time.monotonic() + KEEP_SECONDS
        for tokens, values in zip(parts, np.split(self._values, [len(parts[0])]), strict=False):
            tokens.reference = values

    @property
    def is_whole(self) -> bool:
        return self._done == len(self._values)

    def complete(self, trainer: Trainer) -> None:
        """With the starting point's weights. The batches are the same wherever an attempt goes on."""
        began, before, offset, total = time.monotonic(), self._done, 0, len(self._values)
        show = self._link.show_progress(WorkerPhase.REFERENCE, _ACTIVITY)
        for tokens in self._parts:
            for batch in trainer.in_batches(max(0, self._done - offset), len(tokens)):
                self._values[offset + batch] = trainer.response_log_probs(tokens, batch)
                self._done += len(batch)
                show(self._done / total)
                if self._group.is_leader and (self.is_whole or time.monotonic() >= self._next_write):
                    self._write()
            offset += len(tokens)
        trainer.model.reshard()
        if self._group.is_leader:
            took, kept = time.monotonic() - began, f", after {before:,} from an earlier start" * bool(before)
            message = f"Computed the reference for {total - before:,} pairs in {show_seconds(took)}{kept}."
            self._link.event(EventType.REFERENCE, message, pairs=total, kept=before, seconds=took)

    def _read(self) -> NDArray[np.float32]:
        """Nothing, if the file is damaged or is for other weights or tokens."""
        with suppress(FileNotFoundError):
            stored = self._claim.folder.reference.read_bytes()
            if stored[:_HASH_BYTES] == xxhash.xxh3_64_digest(stored[_HASH_BYTES:], self._seed):
                return np.frombuffer(stored, "<f4", offset=_HASH_BYTES).reshape(-1, 2)
        return self._values[:0]

    def _write(self) -> None:
        began, content = time.monotonic(), self._values[: self._done].tobytes()
        self._claim.check()
        files.publish(self._claim.folder.reference, xxhash.xxh3_64_digest(content, self._seed) + content)
        now = time.monotonic()
        self._next_write = now + max(KEEP_SECONDS, (now - began) / WRITING_SHARE)
