"""Attempts fence each other: a pod cut off from the cluster may still be writing to the volume.

An attempt writes only files that bear its number. Before it commits, deletes or exports, it looks for
a successor's claim.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.folder import RunFolder


class Superseded(BadInput):
    """A later attempt has the folder.

    If it is this job's own, nobody listens to this attempt any more. So the message is for the other case.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        super().__init__(
            f"spec.storage.path: another job has taken over the run folder (attempt {number}). "
            "Give each job a folder of its own."
        )


def numbers(folder: RunFolder) -> list[int]:
    found = sorted(int(name) for name in files.list_names(folder.attempts) if name.isdecimal())
    # A lookup by name sees what a cached NFS listing does not.
    while folder.attempt(following := (found[-1] if found else 0) + 1).exists():
        found.append(following)
    return found


def last_number(folder: RunFolder) -> int:
    return max(numbers(folder), default=0)


@dataclass(frozen=True)
class Claim:
    """An attempt's right to change the run folder, which lasts until a later attempt claims it."""

    folder: RunFolder
    number: int

    @property
    def path(self) -> Path:
        return self.folder.attempt(self.number)

    def take(self, job_uid: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            files.create(self.path / "claim.json", json.dumps({"job": job_uid, "time": time.time()}).encode())
        except FileExistsError:
            raise Superseded(self.number) from None
        files.sync(self.folder.attempts)
        self.check()

    def check(self) -> None:
        last = last_number(self.folder)
        if last > self.number or self.folder.attempt(self.number + 1).exists():
            raise Superseded(max(last, self.number + 1))
