"""The folder that an export goes to."""

import os
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files


def check_output(output: Path) -> None:
    if output.exists() and (not output.is_dir() or files.list_names(output)):
        raise BadInput(f"--output: {output} exists and is not an empty folder. Remove it, or name another.")
    if os.path.ismount(output):
        raise BadInput(
            f"--output: {output} is a mount point, which cannot be replaced. Name a folder inside it."
        )
