"""`steadytune report`. It writes only the page, so it is safe beside a running job."""

import sys
import time
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.choice import open_run
from steadytune.store.folder import RunFolder
from steadytune_trainer.local import printing
from steadytune_trainer.report.history import History
from steadytune_trainer.report.page import render


def main(folder: Path, output: Path | None) -> int:
    run = RunFolder(folder)
    if not run.events.is_file():  # A copy of the logs alone will do.
        run = open_run(folder)
    history = History(run)
    page = render(history, time.time()).encode()
    for flaw in history.flaws:
        printing.note(f"warning: {flaw}")
    if output == Path("-"):
        sys.stdout.buffer.write(page)
        return 0
    target = output or folder / "report.html"
    try:
        if output:
            output.write_bytes(page)
        else:
            files.publish(target, page)  # It replaces a link, which anyone with the volume could have left.
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}. Name another file with --output.") from None
    printing.result(target)
    return 0
