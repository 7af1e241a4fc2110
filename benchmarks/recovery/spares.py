"""From killing a local node until the next step is done, with and without a spare. The model is tiny."""

import time

from benchmarks.harness import figures
from tests.chaos.campaign import RECIPES
from tests.chaos.local import LocalTarget

WAYS = {"With a spare": 1, "Without": 0}


def measure(work):
    results, open_target = {name: [] for name in WAYS}, LocalTarget.factory(work.home)
    for name, spares in WAYS.items():
        with open_target(RECIPES["lora"], {"spareNodes": spares}) as target:
            target.start()
            results[name] = [_recover(target, number % target.ranks) for number in range(work.rounds)]
    return results


def _recover(target, rank):
    folder, gate = target.folder, target.hold(steps_ahead=3)
    target.rest()
    starts, began = len(folder.events("start")), time.time()
    target.kill_node(rank)
    step = target.until(lambda: folder.details("start", "step")[starts:], "the restart")[0]
    gate.unlink()
    return target.until(lambda: folder.metrics()[step : step + 1], "the next step")[0]["time"] - began


def report(results, on_gpu):
    rows = [[name, figures.show(samples, " s")] for name, samples in results.items()]
    spare, without = (figures.median(results[name]) for name in WAYS)
    verdict = figures.verdict("Share of the time without a spare", spare / without, 0.25, at_most=True)
    return figures.table(["A killed local node", "Until the next step is done"], rows), [verdict]
