"""From killing a worker until the next step is done, with and without `training.compile`."""

from contextlib import ExitStack

from benchmarks.harness import contenders, figures
from benchmarks.harness.work import job
from benchmarks.recovery import recovery
from tests.runs import Folder, merged

EAGER, COMPILED = "Eager", "Compiled"


def measure(work):
    # Each saves after every step, so a GPU's model is one whose saves take seconds.
    model, ranks = work.model_or("100m"), work.ranks
    data = work.made_up_rows(model, 64 * ranks, 16)
    spec = job(model, data, ranks, ranks, lora=False, checkpoint={"everySteps": 1, "keepLast": 1})
    results = {EAGER: [], COMPILED: []}
    with ExitStack() as stack:
        trainers = {
            name: stack.enter_context(
                contenders.ours(work.home / name, merged(spec, {"training": {"compile": name == COMPILED}}))
            )
            for name in results
        }
        for name, seconds in recovery.in_turn(trainers, 3 if work.brief else work.rounds):
            results[name].append(seconds)
        compiles = Folder(trainers[COMPILED].home / "run").details("compile", "graphs", "reused", "seconds")
    return {"seconds": results, "compiles": compiles}


def report(results, on_gpu):
    seconds, ((_, _, first), *later) = results["seconds"], results["compiles"]
    rows = [[name, figures.show(samples, " s")] for name, samples in seconds.items()]
    again = sum(graphs - reused for graphs, reused, _ in later)
    ratio = figures.median(seconds[COMPILED]) / figures.median(seconds[EAGER])
    return figures.table(["A killed worker", "Until the next step is done"], rows), [
        figures.figure("The first compilation", f"{first:.0f} s"),
        figures.verdict("Times as long as an eager restart", ratio, 2, at_most=True),
        figures.check("Nothing is compiled again", not again, f"{again} graphs were"),
    ]
