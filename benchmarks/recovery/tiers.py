"""What a killed worker, a killed node and a drain cost when a save takes over a minute.

Our trainer is hit at a random moment of a step. Those that need the volume are hit halfway through a save,
and read the base model from the local disk. DLRover is measured if it is installed (`pip install dlrover
tornado`). With torch 2.13 it needs its master started separately, and DCP's older rule for unsharded tensors.
"""

import math
import random
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil

from benchmarks.harness import contenders, figures, slow_volume
from benchmarks.harness.slow_volume import DLROVER, OURS, PEERS
from benchmarks.harness.turns import FOR_EVER
from benchmarks.harness.work import examples_of, job
from tests.runs import Folder

BYTES_PER_SECOND, NODES, WARNING_SECONDS = 20e6, 2, 15
UNTHROTTLED = "steadytune, on the disk itself"
WORKER, NODE, DRAIN = "A killed worker", "A killed node", f"A drain with {WARNING_SECONDS} s of warning"
MOST_LOST_STEPS = {WORKER: 1, NODE: 2, DRAIN: 0}
# A write is always going on, as that takes slots from the snapshots.
SAVING = {"every": "1s", "keepLast": 1, "memory": {"everySteps": 1}}


def measure(work):
    data, rng = work.made_up_rows(work.model, 64 * NODES, 16), random.Random(0)
    spec = job(work.model, data, NODES, 1, lora=False, nodes=NODES, checkpoint=SAVING)
    results = {"costs": {}}

    def record(who, fault, cost):
        figures.progress(f"tiers: {who}: {fault}: {cost}")
        results["costs"].setdefault(who, {}).setdefault(fault, []).append(cost)
        work.publish(results)

    with slow_volume.ours(work.home / "ours", spec, BYTES_PER_SECOND) as (ours, mount):
        results |= _host_memory(ours)
        for fault in MOST_LOST_STEPS:
            for turn in range(work.rounds):
                train_up_to_a_fault(ours, rng)
                record(OURS, fault, cost_of(ours, fault, turn % NODES, mount))
        results["saveSeconds"] = _lengths_of_saves(ours)
    # Saves follow each other at once here, which a user would not ask for.
    sparing = spec | {"checkpoint": SAVING | {"every": "80s"}}
    with contenders.ours(work.home / "unthrottled", sparing) as unthrottled:
        _host_memory(unthrottled)
        for turn in range(work.rounds):
            train_up_to_a_fault(unthrottled, rng)
            record(UNTHROTTLED, WORKER, cost_of(unthrottled, WORKER, turn % NODES))
    samples = math.ceil(work.rounds / 3)  # Each takes minutes.
    for number, who in enumerate([*PEERS, *[DLROVER] * bool(find_spec("dlrover"))]):
        with slow_volume.peer(
            who, work.home / f"peer {number}", spec, examples_of(ours), BYTES_PER_SECOND
        ) as peer:
            for turn in range(samples):
                _train_into_a_save(peer, (turn + 0.5) / samples)
                record(who, WORKER, cost_of(peer, WORKER, turn % NODES))
    return results


def _highest_step(contender):
    return max([0, *(line["step"] for line in contender.turns.heard("done"))])


def _host_memory(ours):
    """The most that a node holds during a few steps, once it has all of its slots."""
    ours.turns.allow(12)
    ours.all_ranks("done", 8)
    held = []
    ours.until(lambda: held.extend(ours.node_bytes()) or _highest_step(ours) == 12)
    return {"plan": Folder(ours.home / "run").events("plan")[0]["details"], "heldBytes": max(held)}


def _lengths_of_saves(ours):
    return [timings["commitSeconds"] for timings in Folder(ours.home / "run").details("commit", "timings")]


def train_up_to_a_fault(ours, rng):
    """With warm standby workers, and to a random moment of the third step at full pace."""
    ours.turns.allow(step := _highest_step(ours) + 1)
    ours.until(lambda: _highest_step(ours) >= step)
    ours.settle()
    ours.turns.allow(FOR_EVER)
    line = ours.all_ranks("done", _highest_step(ours) + 2)[-1]
    time.sleep(rng.uniform(0, line["time"] - line["began"]))


def _train_into_a_save(peer, fraction):
    """So much of the way from a commit to the next."""
    peer.turns.allow(FOR_EVER)
    known = len(slow_volume.saves_of(peer))
    committed = peer.until(lambda: slow_volume.saves_of(peer)[known:])[0]
    first = slow_volume.saves_of(peer)[0] - peer.turns.heard("done")[0]["time"]
    time.sleep(max(0, committed + fraction * first - time.time()))


def cost_of(contender, fault, node, mount=None):
    old = {line["pid"] for line in contender.turns.heard("waiting")}
    began = _strike(contender, fault, node)

    def new(what, **facts):
        return [line for line in contender.turns.heard(what, began, **facts) if line["pid"] not in old]

    resumed = contender.until(lambda: [each["step"] for each in new("waiting") if each["step"]])[0] - 1
    highest = max(line["step"] for line in contender.turns.heard("done") if line["pid"] in old)
    contender.until(lambda: len(new("done", step=highest + 1)) == NODES)
    ended = new("done", step=highest + 1)[-1]["time"]
    cost = {"steps": highest - resumed, "seconds": ended - began}
    if mount:
        weights = (".safetensors", "manifest.json")
        reads = [(size, path.endswith(weights)) for when, path, size in mount.reads() if began < when < ended]
        cost["weightBytes"] = sum(size for size, counts in reads if counts)
        cost["otherBytes"] = sum(size for size, counts in reads if not counts)
    return cost


def _strike(contender, fault, node):
    def kill(process):
        with suppress(psutil.NoSuchProcess):
            process.kill()

    if fault == WORKER:
        pid, began = (
            sorted(line["pid"] for line in contender.all_ranks("done", _highest_step(contender))[-NODES:])[
                node
            ],
            time.time(),
        )
        contender.kill(pid)
        return began
    agent, began = contender.agents()[node], time.time()
    if fault == NODE:
        contender.kill(agent.pid)  # Its workers die with it.
    else:
        agent.terminate()
        threading.Timer(WARNING_SECONDS, kill, [agent]).start()
    return began


def report(results, on_gpu):
    costs, rows, found = results["costs"], [], []

    def samples(who, fault, name):
        return [each[name] for each in costs.get(who, {}).get(fault, []) if name in each]

    for who, faults in costs.items():
        for fault in faults:
            steps, seconds, read = (samples(who, fault, name) for name in ("steps", "seconds", "weightBytes"))
            shown = [figures.show(steps), figures.show(seconds, " s"), figures.show(read) if read else ""]
            rows.append([who, fault, *shown, len(steps)])
    for fault, most in MOST_LOST_STEPS.items():
        if steps := samples(OURS, fault, "steps"):
            found.append(figures.verdict(f"{fault}, most steps lost", max(steps), most, at_most=True))
    ours = figures.median(samples(OURS, WORKER, "seconds"))
    for who in PEERS:
        if theirs := samples(who, WORKER, "seconds"):
            found.append(figures.verdict(f"Times faster than {who}", figures.median(theirs) / ours, 20))
    if theirs := samples(DLROVER, WORKER, "seconds"):
        found.append(
            figures.figure(f"Times faster than {DLROVER}", figures.show([figures.median(theirs) / ours]))
        )
    if fast := samples(UNTHROTTLED, WORKER, "seconds"):
        gap = 100 * abs(ours / figures.median(fast) - 1)
        found.append(figures.verdict("Percent from the time on the disk itself", gap, 20, at_most=True))
    planned, held = results["plan"]["hostBytes"], results["heldBytes"]
    found += [
        figures.verdict(
            "Weight and checkpoint bytes read in place", max(samples(OURS, WORKER, "weightBytes")), 0, True
        ),
        figures.figure("Other bytes read", figures.show(samples(OURS, WORKER, "otherBytes"))),
        figures.figure("A node's memory", f"{held / 1e9:.2f} GB, planned {planned / 1e9:.2f} GB"),
        figures.verdict("Percent from the plan", 100 * abs(held / planned - 1), 10, at_most=True),
    ]
    if seconds := results.get("saveSeconds"):
        found.append(figures.figure("A save meanwhile took", figures.show(seconds, " s")))
    header = [
        "Trainer",
        "Fault",
        "Finished steps lost",
        "Until the next new step",
        "Weight bytes read",
        "Samples",
    ]
    return figures.table(header, rows), found
