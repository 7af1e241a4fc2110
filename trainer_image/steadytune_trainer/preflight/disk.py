"""How much of a disk a run can count on."""

import shutil
from pathlib import Path

from steadytune.store import checkpoints
from steadytune.store.folder import RunFolder


def room_bytes(folder: Path, checkpoint_bytes: int) -> int | None:
    """What is free, and what the run's checkpoints already take. The folder need not exist yet."""
    folder = folder.resolve()
    disk = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
    if not disk.total:  # Object stores report a size of zero.
        return None
    held = len(checkpoints.committed(RunFolder(folder))) if folder.is_dir() else 0
    return disk.free + held * checkpoint_bytes
