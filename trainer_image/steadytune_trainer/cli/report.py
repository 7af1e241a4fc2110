"""`steadytune report`. It writes only the page, so it is safe beside a running job."""

import sys
import time
from pathlib import Path

from steadytune.errors import BadInput
from steadytune.store import files
from steadytune.store.choice import open_run
from steadytune.store.folder import RunFolder
from steadytune_trainer.local import printing
from steadytune_trainer.report import comparison
from steadytune_trainer.report.history import RunHistory
from steadytune_trainer.report.page import render


def main(folder: Path, others: list[Path], output: Path | None) -> int:
    if len(others) >= comparison.MOST_RUNS:
        raise BadInput(f"A page compares up to {comparison.MOST_RUNS} runs. Name fewer.")
    # A copy of the logs alone will do.
    runs = [
        RunFolder(each) if RunFolder(each).events.is_file() else open_run(each) for each in (folder, *others)
    ]
    histories = list(map(RunHistory, runs))
    page = comparison.render(histories, time.time()) if others else render(histories[0], time.time())
    for history in histories:
        for flaw in history.flaws:
            printing.note(f"warning: {history.folder.path}: {flaw}" if others else f"warning: {flaw}")
    if output == Path("-"):
        sys.stdout.buffer.write(page.encode())
        return 0
    target = output or (Path("comparison.html") if others else folder / "report.html")
    try:
        if output:
            output.write_bytes(page.encode())
        else:  # This replaces a link, which anyone with the volume could have left.
            files.publish(target, page.encode())
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}. Name another file with --output.") from None
    printing.result(target)
    return 0
