"""TensorBoard's event files.

Each attempt empties the earlier attempts' files and writes the whole history to one of its own, so no reader
meets a step twice. Deleting them would not do: TensorBoard's Python loader never gets past a file that has
vanished. The library's own writer would buffer, name the file by the clock, and take
seconds over the checksums of a long history, so only its messages are used.
"""

import os
import struct
import textwrap
import time
from contextlib import suppress
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from steadytune.store import files
from steadytune.store.attempts import Superseded
from steadytune_trainer.tracking.feed import Feed, samples, unseen
from steadytune_trainer.tracking.protocol import TrackerOrder

# Readers take the files in the order of their names.
_NAME = "events.out.tfevents.{:010}.steadytune"


class Board:
    """One attempt's file. After an OSError, `update` can be called again and loses nothing."""

    def __init__(self, order: TrackerOrder) -> None:
        self.attempt = order.attempt
        self._feed = Feed(order)
        self._path = order.claim.folder.tensorboard / _NAME.format(order.attempt)
        self._descriptor: int | None = None
        self._last_steps: dict[str, int] = {}
        # A session that starts at step 0 makes a running TensorBoard forget what it has read.
        self._unwritten = bytearray(_record(Event(wall_time=time.time(), file_version="brain.Event:2")))
        self._unwritten += _record(Event(wall_time=time.time(), session_log={"status": SessionLog.START}))

    def update(self, order: TrackerOrder) -> None:
        for line, new in unseen(self._feed.read(), self._last_steps):
            summary = {"value": [{"tag": name, "simple_value": value} for name, value in new.items()]}
            if "evalLoss" in new and (text := samples(line)):
                summary["value"].append(_text("samples", text))
            self._unwritten += _record(Event(wall_time=line["time"], step=line["step"], summary=summary))
        with suppress(Superseded):
            if self._descriptor is None:
                order.claim.check()
                self._descriptor = self._take_over()
            while self._unwritten:
                order.claim.check()
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
            if order.ending:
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


def _text(tag: str, text: str) -> dict[str, Any]:
    """Indented, so that TensorBoard shows it as it is and not as Markdown."""
    tensor = {"dtype": "DT_STRING", "string_val": [textwrap.indent(text, "    ").encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def _record(event: Event) -> bytes:
    content = event.SerializeToString()
    return _checked(struct.pack("<Q", len(content))) + _checked(content)


def _checked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
