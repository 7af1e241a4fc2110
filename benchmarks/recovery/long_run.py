"""A killed worker at step 100,000, beside one at step 1,000. The model is tiny, so the logs' cost shows.

The steps before are not trained: their lines are copies of the first, with a save at every tenth.
"""

from contextlib import ExitStack

from benchmarks.harness import contenders, figures
from benchmarks.harness.work import job
from benchmarks.recovery import recovery

STEPS = (1000, 100_000)
SOURCES = {"From memory": True, "From the volume": False}


def measure(work):
    model = work.random_llama("tiny")
    data, results = work.made_up_rows(model, 128, 16), {}
    for name, in_memory in SOURCES.items():
        saving = {"everySteps": 1, "keepLast": 1, "memory": {"enabled": in_memory}}
        spec = job(model, data, work.ranks, work.ranks, lora=False, checkpoint=saving)
        results[name] = {str(step): [] for step in STEPS}
        with ExitStack() as stack:
            runs = {}
            for step in STEPS:
                run = contenders.ours(
                    work.home / f"{name} {step}", spec, "late_start", STEADYTUNE_BENCH_STEP=str(step)
                )
                runs[step] = stack.enter_context(run)
                run.turns.allow(step + 1)
            for turn in range(2, work.rounds + 2):
                for step, run in figures.in_rotation(runs.items(), turn):
                    recovery.come_to_rest(run, step + turn - 1)
                    results[name][str(step)].append(recovery.recover(run, step + turn))
                    recovery.come_to_rest(run, step + turn)
    return results


def report(results, on_gpu):
    rows, found = [], []
    for name, by_step in results.items():
        rows.append([name, *(figures.show(each, " s") for each in by_step.values())])
        early, late = map(figures.median, by_step.values())
        found.append(figures.verdict(f"{name}, late over early", late / early, 1.2, at_most=True))
    return figures.table(["Worker killed to next step done", *(f"At step {n:,}" for n in STEPS)], rows), found
