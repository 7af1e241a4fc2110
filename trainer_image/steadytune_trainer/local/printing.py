"""What the commands print. It quotes users' paths and data, which must not steer a terminal."""

import os
import sys
from typing import TextIO

from steadytune.text import printable


def result(text: object) -> None:
    print(printable(str(text), lines=True))


def note(text: str, stream: TextIO | None = None) -> None:
    """On stderr. That nobody reads it any more is no reason to fail."""
    stream = stream or sys.stderr
    try:
        print(printable(text, lines=True), file=stream, flush=True)
    except OSError:
        silence(stream)


def silence(stream: TextIO) -> None:
    """Or Python would fail at its exit, when it tries again to write what is left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
