"""The useful share of wall time under random kills, beside TRL under torchrun at its best save interval.

Each trains on one thread, as a GPU's trainer leaves its host's cores free. Both get the same kills.
TRL's interval is Young's optimum for the rate of the kills and the cost of its saves.
"""

import itertools
import math
import random
import time

from benchmarks.harness import contenders, figures
from benchmarks.harness.contenders import ONE_THREAD
from benchmarks.harness.turns import FOR_EVER
from benchmarks.harness.work import job, share_examples
from steadytune.text import counted
from tests.runs import Folder

OURS, PEER = "steadytune", "TRL under torchrun"
SECONDS_BETWEEN_KILLS = 60
TRIAL_BATCH, GPU_TRIAL_BATCH, TOKENS = 8, 256, 140
BRIEF_SECONDS, TOY_SECONDS = 15, 1
MOST_ROWS = 4096
HEADER = ["Trainer", "Useful", "Step", "Kills", "Saves", "Across a kill, from step to step"]
HEADER += ["Lost to restarts", "To redone steps", "To slow steps and saves"]


def measure(work, minutes=15):
    # A GPU would spend the small model's steps, and a small trial's, on launching kernels.
    size, trial = ("100m", GPU_TRIAL_BATCH) if work.on_gpu else ("small", TRIAL_BATCH)
    model = work.model_or(size) if work.brief else work.random_llama(size)
    kills = moments_of_kills(seconds := 60 * minutes)

    def ours(name, batch):
        rows = work.made_up_rows(model, batch * min(100, math.ceil(MOST_ROWS / batch)), TOKENS)
        spec = job(model, rows, batch, 1, lora=False)
        return contenders.ours(work.home / name, spec, **ONE_THREAD)

    def peer(name, batch, **saving):
        passes = math.ceil(batch / GPU_TRIAL_BATCH)
        options = {
            "per_device_train_batch_size": batch // passes,
            "gradient_accumulation_steps": passes,
            "dataloader_drop_last": True,
            "activation_checkpointing": False,
        }
        settings = {"model": model, "examples": examples, "method": "Full", "options": options, **saving}
        return contenders.peer(work.home / name, "trl_sft", settings, restarts=1000, **ONE_THREAD)

    if work.brief:  # Ours alone, with one kill.
        seconds = BRIEF_SECONDS if work.on_gpu else TOY_SECONDS
        kills = [0.7 * seconds]
    batch = trial if work.brief else batch_for_a_second(ours("our trial", trial), trial)
    with ours("ours", batch) as contender:
        examples = None if work.brief else share_examples(contender)[0]
        results = {OURS: endure(contender, kills, seconds, rested=work.brief)}
        results[OURS]["saves"] = len(Folder(contender.home / "run").events("commit"))
    if work.brief:
        return results
    work.publish(results)
    batch = batch_for_a_second(peer("its trial", trial), trial)
    with peer("peer", batch, seconds_between_failures=SECONDS_BETWEEN_KILLS) as contender:
        results[PEER] = endure(contender, kills, seconds) | {"saves": len(contender.turns.heard("saved"))}
    return results


def moments_of_kills(seconds):
    rng = random.Random(0)
    return sorted(rng.uniform(0, seconds) for _ in range(max(1, round(seconds / SECONDS_BETWEEN_KILLS))))


def batch_for_a_second(trial, batch):
    """A kill costs half a step, so longer steps would count against the slower trainer."""
    with trial:
        trial.take_step(1)
        trial.settle()
        return max(1, round(batch / figures.median(trial.take_step(step)[0] for step in range(2, 7))))


def endure(contender, kills, seconds, rested=False):
    """A kill that falls into a restart is held back until training goes on, so none wastes half a restart."""
    contender.take_step(1)  # Not timed: on a GPU it loads kernels for seconds.
    if rested:  # In so short a run, a standby worker that could not be forked would still be importing.
        contender.settle()
    contender.turns.allow(FOR_EVER)
    began = killed = time.time()
    for moment in kills:
        time.sleep(max(0, began + moment - time.time()))
        pid = contender.until(lambda since=killed: contender.turns.heard("waiting", since + 0.1))[-1]["pid"]
        contender.kill(pid)
        killed = time.time()
        figures.progress(f"goodput: {contender.home.name}: killed at {killed - began:.0f} s of {seconds:.0f}")
    time.sleep(max(0, began + seconds - time.time()))
    # It ends on new ground, so that the last kill is paid for in full.
    highest = max(line["step"] for line in contender.turns.heard("done"))
    last = contender.until(lambda: contender.turns.heard("done", step=highest + 1))[0]
    done = [line for line in contender.turns.heard("done") if line["time"] <= last["time"]]
    steps = [b["time"] - a["time"] for a, b in itertools.pairwise(done) if a["pid"] == b["pid"]]
    return {
        "seconds": last["time"] - began,
        "steps": last["step"] - 1,
        "stepSeconds": figures.median(steps),
        "slowSeconds": sum(steps) - len(steps) * figures.median(steps),
        "redone": len(done) - last["step"],
        "kills": len(kills),
        "restarts": [b["time"] - a["time"] for a, b in itertools.pairwise(done) if a["pid"] != b["pid"]],
    }


def useful(found):
    """Percent: the steps gained, each at the median step's length."""
    return 100 * found["steps"] * found["stepSeconds"] / found["seconds"]


def losses(found):
    step = found["stepSeconds"]
    return sum(each - step for each in found["restarts"]), found["redone"] * step, found["slowSeconds"]


def rows_of(results):
    return [
        [
            name,
            f"{useful(found):.1f}% of {found['seconds']:.0f} s",
            f"{found['stepSeconds']:.2f} s",
            found["kills"],
            found["saves"],
            figures.show(found["restarts"], " s"),
            *(f"{seconds:.0f} s" for seconds in losses(found)),
        ]
        for name, found in results.items()
    ]


def report(results, on_gpu):
    rows = rows_of(results)
    if PEER not in results:
        ((_, share, step, kills, _, across, *_),) = rows
        return figures.table(HEADER, rows), [
            figures.figure(f"Useful time, with {counted(kills, 'kill')}", f"{share}, in steps of {step}"),
            figures.figure("Across a kill, from step to step", across),
        ]
    ours, theirs = useful(results[OURS]), useful(results[PEER])
    return figures.table(HEADER, rows), [
        figures.verdict("Percent useful", ours, 90),
        figures.verdict(
            "Lost time, as a share of the peer's", (100 - ours) / (100 - theirs), 0.25, at_most=True
        ),
    ]
