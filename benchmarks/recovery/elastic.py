"""On the lab cluster: random losses and returns of nodes, with a spare and with `minNodes`.

Each job must end as an undisturbed one does. The operator's node is never taken.
"""

import random
import time
from collections import defaultdict
from datetime import datetime

from benchmarks.harness import figures
from tests.chaos.campaign import RECIPES, REFERENCE, compare
from tests.chaos.cluster import ClusterTarget
from tests.e2e.jobs import ONE_TO_A_NODE
from tests.e2e.opening import open_cluster
from tests.runs import Folder

NODE_LOST_SECONDS, SHRINK_SECONDS = 5, 2
EVENTS_PER_ROUND = 6
COMMON = {
    "podTemplate": {"spec": {"affinity": ONE_TO_A_NODE | {"nodeAffinity": None}}},
    "checkpoint": {"everySteps": None, "every": "1h"},
    "recovery": {
        "nodeLostTimeout": f"{NODE_LOST_SECONDS}s",
        "shrinkAfter": f"{SHRINK_SECONDS}s",
        "hangTimeout": "1m",
    },
}
SPARE, FEWER = "With a spare", "With no room left"
RETURNS = {"kill": "start", "cut": "heal", "drain": "uncordon"}
NAMES = {"kill": "a killed node", "cut": "a silent node", "drain": "a drain"}
GROWING = "Growing back"


def measure(work):
    results, rng = defaultdict(list), random.Random(0)
    with open_cluster() as cluster:
        open_target = ClusterTarget.factory(cluster, work.home)
        for deal, recipe, size in (
            (_with_a_spare, "lora", {"spareNodes": 1}),
            (_with_fewer_nodes, "resized", {"nodes": 3, "minNodes": 1}),
        ):
            with open_target(RECIPES[recipe], COMMON, size) as target:
                target.start()
                target.until(lambda target=target: target.step >= 3, "the first steps")
                for name, sample in deal(target, rng, EVENTS_PER_ROUND * work.rounds):
                    figures.progress(f"elastic: {name}: {sample}")
                    results[name].append(sample)
                target.finish_at(lambda step: step + 20 - step % 20)
                folder = target.keep()
            with open_target(RECIPES[recipe], REFERENCE) as target:
                compare([folder], target, exact=recipe != "resized")
    return dict(results)


def _with_a_spare(target, rng, events):
    for harm in rng.sample([*RETURNS] * events, events // 2):
        gate = target.hold(steps_ahead=3)
        target.job.until(lambda status: status["readySpares"] == 1, "the spare was ready")
        nodes = {pod["spec"]["nodeName"] for pod in target.job.members()} - {target.cluster.operator_node}
        node = rng.choice(sorted(nodes))
        yield f"{SPARE}, {NAMES[harm]}", _lose(target, gate, harm, node)
        gate = target.hold(steps_ahead=3)
        _act(target, RETURNS[harm], node)
        target.job.until(lambda status: status["readySpares"] == 1, "the new spare was ready")
        gate.unlink()


def _with_fewer_nodes(target, rng, events):
    cluster, down = target.cluster, {}
    for _ in range(events):
        node = rng.choice([each for each in cluster.nodes if each != cluster.operator_node])
        gate = target.hold(steps_ahead=3)
        target.job.until(lambda status: status["nodes"] == 3 - len(down), "it had all that there were")
        if node in down:
            starts = len(target.folder.events("start"))
            _act(target, RETURNS[down.pop(node)], node)
            yield GROWING, _resumed(target, starts, None)
            gate.unlink()
            continue
        harm = down[node] = rng.choice(sorted(RETURNS))
        sample = _lose(target, gate, harm, node)
        if harm != "drain":  # The Event's time is rounded down to a second.
            events = cluster.get("events", None, target.job.workspace.namespace)
            detected = max(each["lastTimestamp"] for each in events if each["reason"] == "NodeLost")
            sample["sinceDetection"] = sample["time"] - datetime.fromisoformat(detected).timestamp()
        yield f"{FEWER}, {NAMES[harm]}", sample
    for node, harm in down.items():
        _act(target, RETURNS[harm], node)


def _act(target, action, node):
    if action == "drain":
        only_ours = "--pod-selector=steadytune.dev/job", "--delete-emptydir-data"
        target.cluster.kubectl("drain", node, *only_ours)
    elif action == "uncordon":
        target.cluster.kubectl("uncordon", node)
    else:
        target.cluster.node(action, node)


def _lose(target, gate, harm, node):
    starts, step = len(target.folder.events("start")), target.step
    gate.unlink()
    target.until(lambda: target.step > step + 2, "training went on")
    began = time.time()
    _act(target, harm, node)
    return _resumed(target, starts, None if harm == "drain" else began)


def _resumed(target, starts, began):
    """Without the time of a fault, the seconds are those between two steps."""
    folder = target.folder
    start = target.until(lambda: folder.events("start")[starts:], "the restart")[0]
    step = start["details"]["step"]
    line = target.until(lambda: folder.metrics()[step : step + 1], "the next step")[0]
    before = Folder(folder.path / f"attempts/{folder.details('start', 'attempt')[starts - 1]:04}")
    last, stop = before.metrics()[-1], before.events("stop")
    return {
        "seconds": line["time"] - (began or min(last["time"], stop[0]["time"])),
        "time": line["time"],
        "lost": last["step"] - step,
        "source": start["details"]["source"],
    }


def report(results, on_gpu):
    def values(start, field):
        return [
            each[field]
            for name in results
            if name.startswith(start)
            for each in results[name]
            if field in each
        ]

    rows = [
        [
            name,
            figures.show(values(name, "seconds"), " s"),
            max(values(name, "lost")),
            " or ".join(sorted(set(values(name, "source")))),
            len(samples),
        ]
        for name, samples in sorted(results.items())
    ]
    limits = [
        (
            "With a spare, most seconds after a killed node",
            f"{SPARE}, a killed",
            "seconds",
            NODE_LOST_SECONDS + 3,
        ),
        (
            "With a spare, most seconds after a silent node",
            f"{SPARE}, a silent",
            "seconds",
            NODE_LOST_SECONDS + 3,
        ),
        ("With a spare, most seconds without a step in a drain", f"{SPARE}, a drain", "seconds", 3),
        ("With a spare, most steps lost in a drain", f"{SPARE}, a drain", "lost", 0),
        ("With no room left, most seconds after the detection", FEWER, "sinceDetection", SHRINK_SECONDS + 5),
        ("Most steps lost in growing back", GROWING, "lost", 0),
    ]
    found = [
        figures.verdict(text, max(values(start, field)), limit, at_most=True)
        for text, start, field, limit in limits
        if values(start, field)
    ]
    from_volume = values(GROWING, "source").count("volume")
    found.append(figures.check("Growing reads no checkpoint", not from_volume, f"{from_volume} did"))
    return figures.table(
        ["On the lab", "Until the next step", "Most steps lost", "Source", "Samples"], rows
    ), found
