"""Running a command, and waiting for a condition."""

import re
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")
Completed = subprocess.CompletedProcess[str]


class ClusterError(Exception):
    """A command failed, or the cluster cannot do what was asked."""


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 120, every: float = 0.5) -> T:
    """Poll `condition` for up to `timeout` seconds and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(every)
    return value


def run(
    *command: str | Path,
    stdin: str | IO[bytes] | None = None,
    stdout: int | IO[bytes] = subprocess.PIPE,
    check: bool = True,
) -> Completed:
    source: dict[str, Any] = (
        {"input": stdin} if isinstance(stdin, str) else {"stdin": stdin or subprocess.DEVNULL}
    )
    words = [str(word) for word in command]
    result = subprocess.run(
        words, stdout=stdout, stderr=subprocess.PIPE, text=True, errors="replace", **source
    )
    if check and result.returncode:
        output = f"{result.stdout or ''}{result.stderr}".strip()
        raise ClusterError(f"{shlex.join(words)} exited with {result.returncode}:\n{output[-8000:]}")
    return result


def within(namespace: str | None) -> list[str]:
    return [f"--namespace={namespace}"] if namespace else []


def columns(table: str) -> dict[str, str]:
    """The one row that `kubectl get` printed. Some of its cells may be empty."""
    header, row = table.splitlines()
    return {each[0].strip(): row[each.start() :].split("  ")[0] for each in re.finditer(r"\S+", header)}
