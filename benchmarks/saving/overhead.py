"""What the default snapshots, replicas and saves add to the steps of two nodes while nothing fails.

The machine's speed drifts by more than that, so each step is compared with its neighbours that had no saving.
"""

import itertools
import time
from statistics import fmean

from benchmarks.harness import contenders, figures
from benchmarks.harness.turns import FOR_EVER
from benchmarks.harness.work import job
from benchmarks.recovery.tiers import NODES
from tests.runs import Folder

FIRST_STEP, NEIGHBOURS = 12, 8


def measure(work, minutes=15):
    spec = job(work.model, work.made_up_rows(work.model, 64 * NODES, 16), NODES, 1, lora=False, nodes=NODES)
    with contenders.ours(work.home / "ours", spec, "background") as ours:
        ours.turns.allow(FIRST_STEP - 1)
        ours.all_ranks("waiting", FIRST_STEP)
        ours.settle()
        ours.turns.allow(FOR_EVER)
        time.sleep(60 * minutes)
        last = ours.until(lambda: ours.turns.heard("cost"))[-1]["step"]
        ends = [ours.all_ranks("cost", step) for step in range(FIRST_STEP, last + 1)]
    steps = [
        {
            "saving": after[0]["saving"],
            "seconds": after[-1]["time"] - before[-1]["time"],
            "cpu": sum(line["cpu"] for line in after) - sum(line["cpu"] for line in before),
        }
        for before, after in itertools.pairwise(ends)
    ]
    return {
        "steps": steps,
        "saves": sum(step > FIRST_STEP for step in Folder(ours.home / "run").details("commit", "step")),
    }


def added_percent(steps, name):
    plain = [index for index, step in enumerate(steps) if not step["saving"]]

    def without_saving(index):
        nearest = sorted(plain, key=lambda other: abs(other - index))[:NEIGHBOURS]
        return (
            fmean(steps[other][name] for other in nearest) if steps[index]["saving"] else steps[index][name]
        )

    return 100 * (sum(step[name] for step in steps) / sum(map(without_saving, range(len(steps)))) - 1)


def report(results, on_gpu):
    steps = results["steps"]
    groups = {
        name: [step for step in steps if step["saving"] == saving]
        for name, saving in (("Nothing", False), ("A snapshot, a replica or a save", True))
    }
    rows = [
        [
            name,
            len(group),
            *(figures.show([step[part] for step in group], " s") for part in ("seconds", "cpu")),
        ]
        for name, group in groups.items()
        if group
    ]
    return figures.table(["Beside the step", "Steps", "Wall time", "CPU time"], rows), [
        figures.verdict("Percent more wall time", added_percent(steps, "seconds"), 2, at_most=True),
        figures.figure("Percent more CPU time", figures.show([added_percent(steps, "cpu")])),
        figures.figure("Saves to the volume", str(results["saves"])),
    ]
