"""Step time while a save goes to slow storage: with all cores training, and with one to spare."""

from benchmarks import figures, saves
from benchmarks.contenders import ONE_THREAD

BYTES_PER_SECOND = 100e6
SETTINGS = {
    "ways": ["Ours", "DcpBackgroundStager", "Ours", "Raw"],
    "plainSeconds": 15,
    "bytesPerSecond": BYTES_PER_SECOND,
}


def measure(work):
    return {
        f"{work.ranks} ranks on all cores": saves.save_in_turn(work, "slow", work.ranks, SETTINGS),
        "1 rank on one core": saves.save_in_turn(work, "slow, one core", 1, SETTINGS, **ONE_THREAD),
    }


def slowdown(found):
    """Percent, of the steps that were taken while it was saving."""
    samples = zip(found["lost"], found["steps"], found["stepSeconds"], strict=True)
    return [100 * lost / (steps * seconds) for lost, steps, seconds in samples]


def report(results, on_gpu):
    header = [f"At {BYTES_PER_SECOND / 1e6:.0f} MB/s", "Way", "Steps slower by, %"]
    header += ["Wall time lost, s", "Background CPU, s", "Until durable, s"]
    rows, verdicts = [], []
    for name, case in results.items():
        for way, found in case["ways"].items():
            samples = [slowdown(found), *(found[measure] for measure in saves.MEASURES[1:])]
            rows.append([name, saves.WAYS[way], *map(figures.show, samples)])
        ours = figures.median(slowdown(case["ways"]["Ours"]))
        verdicts.append(figures.verdict(f"{name}, percent slower", ours, 3, at_most=True))
    return figures.table(header, rows), verdicts
