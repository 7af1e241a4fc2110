"""Measures steadytune beside its peers, and prints Markdown. It needs a machine with nothing else to do.

With a GPU it needs no network: it trains a random Llama on made-up rows. docs/performance.md has the method.
"""

import argparse
import importlib.metadata
import json
import os
import re
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import chart, cluster, goodput, recovery, saves, scale, slow, throughput
from benchmarks.work import Work

MEASURES = {
    each.__name__.rpartition(".")[2]: each
    for each in (saves, slow, recovery, throughput, goodput, scale, cluster)
}
ON_GPU = ["saves", "throughput"]
ON_CPU = [name for name in MEASURES if name != "cluster"]


def parse():
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add(
        "measures",
        nargs="*",
        help=f"Default: {' '.join(ON_CPU)}; with a GPU, {' '.join(ON_GPU)}. Also cluster, on the lab",
    )
    add("--data", type=Path, help="rows for throughput, such as GSM8K's test.jsonl. Default: made-up rows")
    add(
        "--llama",
        choices=["tiny", "small", "1b", "3b", "8b"],
        help="a random Llama in place of SmolLM2; with a GPU, 1b",
    )
    add("--ranks", type=int, help="where a measure has several. Default: the GPUs, else 2")
    add("--rounds", type=int, default=5, help="samples of each figure. Default: 5")
    add("--minutes", type=float, default=15, help="of goodput, for each trainer. Default: 15")
    add(
        "--search", action="store_true", help="throughput tries more of TRL's settings, with LoRA on one rank"
    )
    add(
        "--folder",
        type=Path,
        default=Path("runs/bench"),
        help="on the disk to measure; results.json is kept there",
    )
    add("--chart", type=Path, help="measure nothing, and draw results.json into this SVG file")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"there is no measure {min(unknown)}. Choose from: {', '.join(MEASURES)}")
    if options.data and not options.data.is_file():
        parser.error(f"--data: {options.data} is not a file")
    return options


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else 'an unnamed CPU'}"]
    parts += [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")]
    return ", ".join(parts)


def main():
    options, gpus = parse(), torch.cuda.device_count()
    options.folder.mkdir(parents=True, exist_ok=True)
    stored = options.folder / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    if options.chart:
        return chart.draw(results, options.chart)
    transformers.logging.disable_progress_bar()
    print(f"{machine()}. Medians, with the range in brackets.")
    extras = {"throughput": {"search": options.search}, "goodput": {"minutes": options.minutes}}
    for name in options.measures or (ON_GPU if gpus else ON_CPU):
        with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as home:
            llama, data = options.llama or ("1b" if gpus else None), options.data and options.data.absolute()
            work = Work(Path(home), llama, data, options.ranks or gpus or 2, options.rounds)
            results[name] = MEASURES[name].measure(work, **extras.get(name, {}))
        stored.write_text(json.dumps(results, indent=1))
        text, verdicts = MEASURES[name].report(results[name], bool(gpus))
        print(f"\n## {name.capitalize()}\n\n{text}\n", *verdicts, sep="\n", flush=True)
    return None


main()
