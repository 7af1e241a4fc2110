"""From killing a worker until the next step is done, beside `torchrun --max-restarts` with DCP."""

import time

from benchmarks.harness import contenders, figures
from benchmarks.harness.work import examples_of, job, share_examples
from tests.runs import Folder

OURS, PEER = "steadytune", "torchrun and DCP"
TARGETS = {"Tiny model": 8, "Real model": 3}


def measure(work):
    # Each saves after every step, so a GPU's model is one whose saves take seconds.
    models = {} if work.brief else {"Tiny model": work.random_llama("tiny")}
    models["Real model"] = work.model_or("100m")
    results = {name: {OURS: [], PEER: []} for name in models}
    for name, model in models.items():
        for who, seconds in _recoveries(work, name, model):
            figures.progress(f"recovery, {name}: {who}: {seconds:.2f} s")
            results[name][who].append(seconds)
            work.publish(results)
    return results


def _recoveries(work, name, model):
    home, ranks = work.home / f"recovery, {name}", work.ranks
    data = work.made_up_rows(model, 64 * ranks, 16)
    spec = job(model, data, ranks, ranks, lora=False, checkpoint={"everySteps": 1, "keepLast": 1})
    with contenders.ours(home / "ours", spec) as ours:
        settings = {"model": model, "examples": examples_of(ours)}
        with contenders.peer(home / "peer", "fsdp_dcp", settings, ranks, restarts=work.rounds) as peer:
            share_examples(ours)
            yield from in_turn({OURS: ours, PEER: peer}, 1 if work.brief else work.rounds)


def in_turn(trainers, rounds):
    """Yields each trainer's name with the seconds of one of its recoveries."""
    for each in trainers.values():
        each.turns.allow(1)
    for step in range(2, rounds + 2):
        reached = dict.fromkeys(trainers.values(), step - 1)
        for who, each in figures.in_rotation(trainers.items(), step):
            for other in trainers.values():
                come_to_rest(other, reached[other])
            yield who, recover(each, step)
            reached[each] = step


def come_to_rest(contender, step):
    """The step is saved, and our standby workers are ready."""
    contender.all_ranks("waiting", step + 1)
    if (run := contender.home / "run").exists():
        contender.until(lambda: step in Folder(run).details("commit", "step"))
    contender.settle()


def recover(contender, step):
    *survivors, victim = (line["pid"] for line in contender.all_ranks("waiting", step))
    began = time.time()
    contender.kill(victim)
    contender.turns.allow(step)
    done = contender.all_ranks("done", step)
    assert not {line["pid"] for line in done} & set(survivors), "a worker went on without the others"
    return done[-1]["time"] - began


def ratio(case):
    return figures.median(case[PEER]) / figures.median(case[OURS])


def report(results, on_gpu):
    def show(samples):
        return figures.show(samples, " s") if samples else "not measured"

    rows = [[name, show(case[OURS]), show(case[PEER])] for name, case in results.items()]
    if on_gpu:
        found = [
            figures.figure(
                "Kill to next step done" + f", {name.lower()}" * (len(rows) > 1), f"{ours}; {PEER}: {peer}"
            )
            for name, ours, peer in rows
        ]
    else:
        found = [
            figures.verdict(f"{name}, times faster", ratio(case), TARGETS[name])
            for name, case in results.items()
            if all(case.values())
        ]
    return figures.table(["Worker killed to next step done", OURS, PEER], rows), found
