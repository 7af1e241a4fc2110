"""What a save costs. Our real workers train, and save the same state in each way in turn."""

import json

from benchmarks import contenders, figures
from benchmarks.work import job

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
MEASURES = ("blocked", "lost", "cpu", "durable")


def measure(work):
    return save_in_turn(work, "saves", work.ranks, {"ways": ROUND, "plainSeconds": 4})


def save_in_turn(work, name, ranks, settings, **environment):
    # On a CPU the steps are short: the loss is a difference of step times, and their noise grows with them.
    batch, tokens = (16 * ranks, 500) if work.on_gpu else (ranks, 16)
    data = work.made_up_rows(work.model, 64 * ranks, tokens)
    spec = job(work.model, data, batch, ranks, lora=False, checkpoint={"keepLast": 1})
    environment["STEADYTUNE_BENCH_SETTINGS"] = json.dumps(settings | {"rounds": work.rounds})
    with contenders.ours(work.home / name, spec, "saving", **environment) as ours:
        ours.all_ranks("waiting", 1)
        ours.settle()
        figures.progress(f"{name}: saving in each way in turn")
        ours.turns.allow(1)
        ours.all_ranks("waiting", 2)
        size = sum(path.stat().st_size for path in ours.home.glob("run/checkpoints/*/*.safetensors"))
        ways = {}
        for line in ours.turns.heard("saved"):
            for measure in (*MEASURES, "steps", "stepSeconds"):
                ways.setdefault(line["way"], {}).setdefault(measure, []).append(line[measure])
    return {"bytes": size, "ways": ways}


def best_dcp(disk, measure):
    return min(figures.median(found[measure]) for way, found in disk.items() if way.startswith("Dcp"))


def report(results, on_gpu):
    disk = results["ways"]
    ours = {name: figures.median(samples) for name, samples in disk["Ours"].items()}
    header = ["Way", "Blocked, ms", "Wall time lost, s", "Background CPU, s", "Until durable, s"]
    rows = [
        [WAYS[way], figures.show([1000 * each for each in disk[way]["blocked"]])]
        + [figures.show(disk[way][name]) for name in MEASURES[1:]]
        for way in WAYS
    ]
    size = f"{results['bytes'] / 1e9:.2f} GB, with steps of {ours['stepSeconds']:.2f} s."
    text = f"{size}\n\n{figures.table(header, rows)}"
    if on_gpu:
        return text, [
            figures.verdict("Blocked, in ms", 1000 * ours["blocked"], 10, at_most=True),
            figures.verdict("Percent lost at a save a minute", 100 * ours["lost"] / 60, 1, at_most=True),
        ]
    # Noise can make a small loss negative, but it is no less than the CPU time that the save took.
    lost = max(ours["lost"], ours["cpu"])
    return text, [
        figures.verdict(
            "Blocked, against torch.save", figures.median(disk["TorchSave"]["blocked"]) / ours["blocked"], 500
        ),
        figures.verdict("Blocked, against DCP's best", best_dcp(disk, "blocked") / ours["blocked"], 5),
        figures.verdict("Lost, against DCP's best", best_dcp(disk, "lost") / lost, 5),
        figures.verdict("Durable, against DCP's best", best_dcp(disk, "durable") / ours["durable"], 1.5),
        figures.verdict(
            "Percent of the raw rate", 100 * figures.median(disk["Raw"]["durable"]) / ours["durable"], 85
        ),
    ]
