"""Reads what `faulthandler` dumps."""

import re

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_WAITS_FOR_PEERS = ("/torch/distributed/", "/steadytune_trainer/runtime/group.py")


def main_line(dump: str) -> tuple[str | None, bool]:
    """Where the main thread stands, and whether it waits there for another rank."""
    # Threads are listed newest first, and frames innermost first.
    frame = _FRAME.search(dump.rpartition("(most recent call first)")[2])
    if frame is None:
        return None, False
    path, line, function = frame.groups()
    waits = any(part in path for part in _WAITS_FOR_PEERS)
    return f"{path.rpartition('site-packages/')[2]}:{line} in {function}", waits
