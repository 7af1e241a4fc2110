"""What a save costs. Our real workers train, and save the same state in each way in turn.

Only our times include building the state dict and deleting old checkpoints. The background CPU time is that
of a rank's other threads. Raw writes use `O_DIRECT` from one block in memory.
"""

import json
import shutil

from benchmarks.harness import contenders, disk, figures
from benchmarks.harness.work import job, state_bytes
from steadytune_trainer.runtime import memory

WAYS = {
    "Ours": "steadytune",
    "TorchSave": "`torch.save`, gathered",
    "Dcp": "DCP `save`",
    "DcpAsync": "DCP `async_save`",
    "DcpStager": "DCP `async_save`, reused stager",
    "DcpBackgroundStager": "DCP `async_save`, reused stager in a thread",
    "Raw": "Raw writes",
}
# Our loss is no larger than a step's noise, so it gets three samples a round.
ROUND = ["Ours", "TorchSave", "DcpAsync", "Ours", "Dcp", "DcpStager", "Ours", "DcpBackgroundStager", "Raw"]
BRIEF_ROUND = ["Ours", "Ours", "Ours", "Raw", "DcpBackgroundStager"]
MEASURES = ("blocked", "lost", "cpu", "durable")
SIZES = ("1b", "400m", "100m")
# At most: two of our checkpoints and a peer's, and in memory three slots, two stagers and a gathered copy.
STATES_ON_DISK, STATES_IN_MEMORY = 3.5, 7


def measure(work):
    settings = {"ways": ROUND, "plainSeconds": 4}
    if work.brief:
        settings = {"ways": BRIEF_ROUND, "plainSeconds": 1 if work.on_gpu else 0.1, "rounds": 1}
    model = work.model_or(_largest_size(work, 2 if work.brief else 20)) if work.on_gpu else work.model
    return save_in_turn(work, "saves", model, work.ranks, settings, work.publish)


def _largest_size(work, seconds):
    """That there is room for, and that this disk can save in so many seconds."""
    room = min(
        shutil.disk_usage(work.home).free / STATES_ON_DISK, memory.available_bytes() / STATES_IN_MEMORY
    )
    rate = disk.bytes_per_second(work.home)
    figures.progress(
        f"saves: the disk writes {rate / 1e6:.0f} MB/s, and a state may take {room / 1e9:.1f} GB"
    )
    return next((size for size in SIZES if state_bytes(size) <= min(room, rate * seconds)), SIZES[-1])


def save_in_turn(work, name, model, ranks, settings, publish, **environment):
    # On a CPU the steps are short: the loss is a difference of step times, and their noise grows with them.
    # On a GPU they are those of the default batch size, as the copy to the host must fit beside one.
    batch, tokens = (32 * ranks, 1000) if work.on_gpu else (ranks, 16)
    data = work.made_up_rows(model, 64 * ranks, tokens)
    spec = job(model, data, batch, ranks, lora=False, checkpoint={"keepLast": 1})
    settings = {"rounds": work.rounds, "ranks": ranks} | settings
    environment["STEADYTUNE_BENCH_SETTINGS"] = json.dumps(settings)
    ways = {}
    with contenders.ours(work.home / name, spec, "saving", **environment) as ours:
        ours.all_ranks("waiting", 1)
        ours.settle()
        figures.progress(f"{name}: saving in each way in turn")
        ours.turns.allow(1)
        for number in range(settings["rounds"] * len(settings["ways"])):
            line = ours.until(lambda number=number: ours.turns.heard("saved")[number:])[0]
            for measure in (*MEASURES, "steps", "stepSeconds"):
                ways.setdefault(line["way"], {}).setdefault(measure, []).append(line[measure])
            publish(results := {"bytes": line["bytes"], "ways": ways})
    return results


def best_dcp(ways, measure):
    return min(figures.median(found[measure]) for way, found in ways.items() if way.startswith("Dcp"))


def targets(blocked_seconds, lost_seconds):
    """Of one save, on a GPU."""
    return [
        figures.verdict("Blocked per save, in ms", 1000 * blocked_seconds, 10, at_most=True),
        figures.verdict("Percent lost at a save a minute", 100 * lost_seconds / 60, 1, at_most=True),
    ]


def report(results, on_gpu):
    ways = results["ways"]
    ours = {name: figures.median(samples) for name, samples in ways["Ours"].items()}
    header = ["Way", "Blocked, ms", "Wall time lost, s", "Background CPU, s", "Until durable, s"]
    rows = [
        [WAYS[way], figures.show([1000 * each for each in ways[way]["blocked"]])]
        + [figures.show(ways[way][name]) for name in MEASURES[1:]]
        for way in WAYS
        if way in ways
    ]
    size = f"{results['bytes'] / 1e9:.2f} GB, with steps of {ours['stepSeconds']:.2f} s."
    text = f"{size}\n\n{figures.table(header, rows)}"
    if on_gpu:
        return text, [
            *targets(ours["blocked"], ours["lost"]),
            figures.figure("State", size),
            *(
                figures.figure(name, f"blocked {blocked} ms, lost {lost} s, durable after {durable} s")
                for name, blocked, lost, _, durable in rows
            ),
        ]
    if ways.keys() < WAYS.keys():
        return text, []
    # Noise can make a small loss negative, but it is no less than the CPU time that the save took.
    lost = max(ours["lost"], ours["cpu"])
    return text, [
        figures.verdict(
            "Blocked, against torch.save", figures.median(ways["TorchSave"]["blocked"]) / ours["blocked"], 500
        ),
        figures.verdict("Blocked, against DCP's best", best_dcp(ways, "blocked") / ours["blocked"], 5),
        figures.verdict("Lost, against DCP's best", best_dcp(ways, "lost") / lost, 5),
        figures.verdict("Durable, against DCP's best", best_dcp(ways, "durable") / ours["durable"], 1.5),
        figures.verdict(
            "Percent of the raw rate", 100 * figures.median(ways["Raw"]["durable"]) / ours["durable"], 85
        ),
    ]
