"""What the commands print. It quotes users' paths and data, which must not steer a terminal."""

import os
import sys
from typing import TextIO

from steadytune.text import printable


def as_lines(*lines: object) -> str:
    """A line break within one of them is not ours, so it is escaped too."""
    return "\n".join(printable(str(line)) for line in lines)


def result(*lines: object) -> None:
    print(as_lines(*lines))


def note(*lines: str, stream: TextIO | None = None) -> None:
    """On stderr. That nobody reads it any more is no reason to fail."""
    stream = stream or sys.stderr
    try:
        print(as_lines(*lines), file=stream, flush=True)
    except OSError:
        silence(stream)


def silence(stream: TextIO) -> None:
    """Or Python would fail at its exit, when it tries again to write what is left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
