"""Runs the parts one after another, each within its share of the time, and ends all that they start."""

import ctypes
import json
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kit.parts import Part

RESERVED_SHARE = 0.5
"""While a part runs, the later ones weigh this much of their seconds. So the first, which matter most, may
overrun, and one that hangs still leaves time for the rest."""
DYING_SECONDS = 5
TAIL_CHARACTERS = 3000
_SET_CHILD_SUBREAPER = 36


def time_limit(left: float, parts: Sequence[Part]) -> float:
    """For the first of `parts`. What it does not use goes to the others."""
    own, *later = (part.seconds for part in parts)
    return left * own / (own + RESERVED_SHARE * sum(later))


@dataclass
class Runner:
    """It takes over this process's children, and its handling of Ctrl-C."""

    site: Path
    scratch: Path
    environment: Mapping[str, str]
    log: Path
    deadline: float
    """On the monotonic clock."""
    keep: bool = False
    stopped: bool = False

    def run(self, parts: Sequence[Part]) -> Iterator[tuple[str, dict[str, Any]]]:
        # Agents have sessions of their own. This way they become our children when their parents die.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: setattr(self, "stopped", True))
        for index, part in enumerate(parts):
            limit = time_limit(self.deadline - time.monotonic(), parts[index:])
            if self.stopped or limit <= 0:
                return
            print(f"{part.name}: running, for at most {limit:.0f} s", flush=True)
            yield part.name, self._run(part, limit)

    def _run(self, part: Part, limit: float) -> dict[str, Any]:
        summary, folder = self.scratch / f"{part.name}.json", self.scratch / part.name
        command, began = [*part.command, f"--summary={summary}", f"--folder={folder}"], time.monotonic()
        with self.log.open("ab+", buffering=0) as log:
            log.write(f"\n##### {part.name}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command,
                cwd=self.site,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while (
                (status := process.poll()) is None and time.monotonic() < began + limit and not self.stopped
            ):
                time.sleep(0.05)
            _end_descendants()
            process.poll()
            log.seek(start)
            output = log.read().decode(errors="replace")
        found: dict[str, Any] = json.loads(summary.read_text()) if summary.exists() else {}
        if status is None:
            outcome = "stopped" if self.stopped else "timed out"
        else:
            checks = [each["met"] for each in found.get("findings", []) if each["kind"] == "check"]
            outcome = "passed" if status == 0 and found and all(checks) else "failed"
        if not self.keep:
            shutil.rmtree(folder, ignore_errors=True)
        result = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1), "exitStatus": status}
        return result | found | ({} if outcome == "passed" else {"output": output[-TAIL_CHARACTERS:]})


def _end_descendants() -> None:
    """Again and again, as an agent replaces its workers. One that is stuck in a driver is given up."""
    deadline = time.monotonic() + DYING_SECONDS
    while (family := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=0.2)
