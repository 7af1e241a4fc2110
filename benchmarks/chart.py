"""The chart of docs/performance.md: for each headline figure, our bar and the peers'."""

from benchmarks.harness import figures
from benchmarks.recovery import goodput
from benchmarks.saving import saves

OURS, OTHERS = "#1a73e8", "#9aa0a6"


def _saves(results):
    disk = {saves.WAYS[way].replace("`", ""): found for way, found in results["ways"].items() if way != "Raw"}
    yield (
        "Training blocked per save (ms)",
        {n: [1000 * s for s in each["blocked"]] for n, each in disk.items()},
    )
    yield "Wall time lost per save (s)", {name: each["lost"] for name, each in disk.items()}


def _recovery(results):
    yield (
        "Worker killed to next step done (s)",
        {
            f"{who}, {model.lower()}": samples
            for model, case in results.items()
            for who, samples in case.items()
        },
    )


def _throughput(results):
    work, case = next(iter(results.items()))
    yield f"Tokens per second ({work})", {name: each["tokensPerSecond"] for name, each in case.items()}


def _goodput(results):
    yield (
        "Wall time lost to a kill a minute (%)",
        {n: [100 - goodput.useful(each)] for n, each in results.items()},
    )


PANELS = {"saves": _saves, "recovery": _recovery, "throughput": _throughput, "goodput": _goodput}


def draw(results, path):
    import matplotlib.pyplot as plt  # Nothing else needs it.

    found = [panel for name, panels in PANELS.items() if name in results for panel in panels(results[name])]
    if not found:
        raise SystemExit(f"The chart has nothing to show. Measure any of these first: {' '.join(PANELS)}")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "steadytune", "font.size": 9})
    heights = [len(bars) for _, bars in found]
    figure, axes = plt.subplots(len(found), figsize=(8, 7.5), height_ratios=heights, layout="constrained")
    for axis, (title, bars) in zip(axes, found, strict=True):
        colors = [OURS if name.startswith("steadytune") else OTHERS for name in bars]
        axis.barh(list(bars), [figures.median(each) for each in bars.values()], color=colors)
        for row, samples in enumerate(bars.values()):
            axis.plot([min(samples), max(samples)], [row, row], color="#202124", linewidth=0.8)
            axis.annotate(
                figures.show([figures.median(samples)]),
                (max(samples), row),
                (5, 0),
                textcoords="offset points",
                va="center",
            )
        axis.set_title(title, loc="left", fontweight="bold")
        axis.invert_yaxis()
        axis.margins(x=0.1)
        axis.set_xticks([])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
