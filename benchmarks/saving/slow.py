"""Step time while a save goes to slow storage: with all cores training, and with one to spare.

Each `fsync` is delayed, to simulate a file server.
"""

from benchmarks.harness import figures
from benchmarks.harness.contenders import ONE_THREAD
from benchmarks.saving import saves

BYTES_PER_SECOND = 100e6
SETTINGS = {
    "ways": ["Ours", "DcpBackgroundStager", "Ours", "Raw"],
    "plainSeconds": 15,
    "bytesPerSecond": BYTES_PER_SECOND,
}


def measure(work):
    brief = {"ways": ["Ours"], "plainSeconds": 2 if work.on_gpu else 0.1, "rounds": 1}
    settings = SETTINGS | (brief if work.brief else {})
    cases = {f"{work.ranks} rank{'s' * (work.ranks > 1)} on all cores": (work.ranks, {})}
    if not (work.on_gpu or work.brief):  # A GPU's trainer has cores to spare anyway.
        cases["1 rank on one core"] = 1, ONE_THREAD
    model, results = work.model_or("100m"), {}
    for name, (ranks, environment) in cases.items():

        def publish(found, name=name):
            results[name] = found
            work.publish(results)

        saves.save_in_turn(work, f"slow, {name}", model, ranks, settings, publish, **environment)
    return results


def slowdown(found):
    """Percent, of the steps that were taken while it was saving."""
    samples = zip(found["lost"], found["steps"], found["stepSeconds"], strict=True)
    return [100 * lost / (max(1, steps) * seconds) for lost, steps, seconds in samples]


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
