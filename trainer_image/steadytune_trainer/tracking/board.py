"""TensorBoard's event files.

Each attempt empties the earlier attempts' files and writes the whole history to one of its own, so no reader
meets a step twice. Deleting them would not do: TensorBoard's Python loader never gets past a file that has
vanished. The format is encoded here because the `tensorboard` package brings gRPC, a web server and Pillow,
which every worker would then import.
"""

import ctypes
import os
import struct
import time
from contextlib import suppress

import google_crc32c

from steadytune.store import files
from steadytune.store.attempts import Superseded
from steadytune_trainer.tracking.brief import Brief
from steadytune_trainer.tracking.feed import Feed, unseen

# Readers take the files in the order of their names.
_NAME = "events.out.tfevents.{:010}.steadytune"


class Board:
    """One attempt's file. After an OSError, `update` can be called again and loses nothing."""

    def __init__(self, brief: Brief) -> None:
        self.start = brief.start
        self._feed = Feed(brief)
        self._path = brief.claim.folder.tensorboard / _NAME.format(brief.start.attempt)
        self._descriptor: int | None = None
        self._last_steps: dict[str, int] = {}
        # A session that starts at step 0 makes a running TensorBoard forget what it has read.
        self._unwritten = bytearray(_event(time.time(), 0, _VERSION) + _event(time.time(), 0, _SESSION_START))

    def update(self, brief: Brief) -> None:
        for line, new in unseen(self._feed.read(), self._last_steps):
            self._unwritten += _event(line["time"], line["step"], _summary(new))
        with suppress(Superseded):
            if self._descriptor is None:
                brief.claim.check()
                self._descriptor = self._take_over()
            while self._unwritten:
                brief.claim.check()
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
            if brief.ending:
                os.fsync(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _take_over(self) -> int:
        self._path.parent.mkdir(exist_ok=True)
        for path in self._path.parent.glob("events.*.steadytune"):
            if path < self._path and path.stat().st_size:
                files.publish(path, b"")  # A straggler keeps the old file, which then has no name.
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


_VERSION = _field(3, b"brain.Event:2")
_SESSION_START = _field(7, b"\x08\x01")


def _summary(values: dict[str, float]) -> bytes:
    """Event.summary, with a tag and a simple_value for each. c_float turns what is too large into inf."""
    tagged = (
        _field(1, name.encode()) + struct.pack("<Bf", 0x15, ctypes.c_float(value).value)
        for name, value in values.items()
    )
    return _field(5, b"".join(_field(1, each) for each in tagged))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    """An Event message in a TFRecord."""
    event = struct.pack("<BdB", 0x09, wall_time, 0x10) + _varint(step) + content
    return _checked(struct.pack("<Q", len(event))) + _checked(event)


def _checked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
