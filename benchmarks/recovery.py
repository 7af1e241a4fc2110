"""From killing a worker until the next step is done, beside `torchrun --max-restarts` with DCP."""

import os
import signal
import time

from benchmarks import contenders, figures
from benchmarks.work import job, share_examples
from tests.runs import Folder

OURS, PEER = "steadytune", "torchrun and DCP"
TARGETS = {"Tiny model": 8, "Real model": 3}


def measure(work):
    models = work.random_llama("tiny"), work.model
    return {name: _compare(work, name, model) for name, model in zip(TARGETS, models, strict=True)}


def _compare(work, name, model):
    home, ranks = work.home / f"recovery, {name}", work.ranks
    data = work.made_up_rows(model, 64 * ranks, 16)
    spec = job(model, data, ranks, ranks, lora=False, checkpoint={"everySteps": 1, "keepLast": 1})
    results = {OURS: [], PEER: []}
    with contenders.ours(home / "ours", spec) as ours:
        settings = {"model": model, "examples": share_examples(ours)[0]}
        with contenders.peer(home / "peer", "fsdp_dcp", settings, ranks, restarts=1000) as peer:
            for each in (ours, peer):
                each.take_step(1)
                _come_to_rest(each, 1)
            for step in range(2, work.rounds + 2):
                for who, each in figures.in_rotation({OURS: ours, PEER: peer}.items(), step):
                    results[who].append(_recover(each, step))
                    figures.progress(f"{home.name}: {who}: {results[who][-1]:.2f} s")
                    _come_to_rest(each, step)
    return results


def _come_to_rest(contender, step):
    """The step is saved, and our standby workers are ready."""
    contender.all_ranks("waiting", step + 1)
    if (run := contender.home / "run").exists():
        contender.until(lambda: step in Folder(run).details("commit", "step"))
    contender.settle()


def _recover(contender, step):
    *survivors, victim = (line["pid"] for line in contender.all_ranks("waiting", step))
    began = time.time()
    os.kill(victim, signal.SIGKILL)
    contender.turns.allow(step)
    done = contender.all_ranks("done", step)
    assert not {line["pid"] for line in done} & set(survivors), "a worker went on without the others"
    return done[-1]["time"] - began


def ratio(case):
    return figures.median(case[PEER]) / figures.median(case[OURS])


def report(results, on_gpu):
    rows = [
        [name, *(figures.show(case[who], " s") for who in (OURS, PEER))] for name, case in results.items()
    ]
    verdicts = [
        figures.verdict(f"{name}, times faster", ratio(case), TARGETS[name]) for name, case in results.items()
    ]
    return figures.table(["Worker killed to next step done", OURS, PEER], rows), [] if on_gpu else verdicts
