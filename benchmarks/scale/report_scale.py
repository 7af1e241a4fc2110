"""Times `steadytune report` on the made-up logs of a long run: `python -m benchmarks.scale.report_scale`."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.logs import Logs
from tests.runs import steadytune

STEPS, ATTEMPTS, RUNS = 100_000, 20, 3


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        logs, each = Logs(Path(home), save_every=20), STEPS // ATTEMPTS
        for first in range(0, STEPS - each, each):
            logs.attempt(first).train(first + each + 10).fail()
        folder = logs.attempt(STEPS - each).train(STEPS).event("finish").write()
        seconds = []
        for _ in range(RUNS):
            began = time.monotonic()
            steadytune("report", folder, check=True)
            seconds.append(time.monotonic() - began)
        size = (folder / "report.html").stat().st_size
    print(f"{STEPS:,} steps, {STEPS // 20:,} saves: {statistics.median(seconds):.1f} s, {size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
