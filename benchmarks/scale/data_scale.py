"""How preparing data and resuming grow with the number of rows.

    python -m benchmarks.scale.data_scale --model HuggingFaceTB/SmolLM2-135M-Instruct --rows 100000 1000000

Each measurement runs in a fresh process, so that its peak memory is its own, and prints one line of JSON.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from steadytune import spec
from steadytune.spec.jobfile import parse_spec
from steadytune.store.contents import FileId
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.rows.items import read_items
from steadytune_trainer.data.sources.files import find
from steadytune_trainer.data.sources.request import Request
from steadytune_trainer.data.tokens.arrow_file import Block, Tokens, writing_tokens
from steadytune_trainer.data.tokens.examples import Example, ExampleMaker
from steadytune_trainer.data.tokens.preparation import prepare

Figures = dict[str, float]

FORMATS = ("jsonl", "json", "csv", "parquet")


def sums(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(count):
        a, b = rng.randrange(1000), rng.randrange(1000)
        yield {"question": f"What is {a} plus {b}?", "answer": f"It is {a + b}."}


def write_files(folder: Path, count: int) -> Figures:
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in sums(count))
    (folder / "rows.json").write_text(json.dumps(list(sums(count))))
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["question", "answer"])
        writer.writeheader()
        writer.writerows(sums(count))
    pq.write_table(pa.Table.from_pylist(list(sums(count))), folder / "rows.parquet")
    return {name: round((folder / f"rows.{name}").stat().st_size / 2**20, 1) for name in FORMATS}


def measured(work: Callable[[], object]) -> Figures:
    def cpu_seconds() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    began, cpu_before = time.perf_counter(), cpu_seconds()
    work()
    return {
        "wallSeconds": round(time.perf_counter() - began, 3),
        "cpuSeconds": round(cpu_seconds() - cpu_before, 3),
        "peakMiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def read(folder: Path, suffix: str) -> Figures:
    data = spec.Data(train=f"rows.{suffix}")
    items = read_items(find(folder, data, *Request.train(data)), data, lambda _: None)
    return measured(lambda: sum(1 for _ in items))


def tokenize(folder: Path, model: str) -> Figures:
    from transformers import AutoTokenizer

    data = spec.Data(train="rows.jsonl")
    maker = ExampleMaker(AutoTokenizer.from_pretrained(model), data, datetime.now().astimezone())

    def work() -> None:
        source = find(folder, data, *Request.train(data))
        FileId.of_all(source.files, None, lambda: None)
        with writing_tokens(folder / "tokens.arrow") as writer:
            prepare([source], maker, [writer.add], lambda _: None)
        FileId.of(folder / "tokens.arrow", None, lambda: None)

    return measured(work) | {"tokensMiB": (folder / "tokens.arrow").stat().st_size // 2**20}


def write_examples(folder: Path, count: int) -> Figures:
    """Opening tokens does not depend on what they say, so resuming can be measured without tokenizing."""
    block = Block.of([Example(list(range(56)), [False] * 46 + [True] * 10)] * 500)
    with writing_tokens(folder / "tokens.arrow") as writer:
        for _ in range(count // 500):
            writer.add(block)
    return {"tokens": (folder / "tokens.arrow").stat().st_size // 2**20}


def resume(folder: Path) -> Figures:
    """The data's part in a restart: open the tokens, and get the examples of the third epoch's last step."""
    job = parse_spec({"model": {"name": "any"}, "data": {"train": "any"}, "training": {"epochs": 3}})
    opened: list[Tokens] = []
    opening = measured(lambda: opened.append(Tokens(folder / "tokens.arrow")))
    batches = Batches(len(opened[0]), job)
    ordering = measured(lambda: batches.examples(batches.total_steps))
    fetching = measured(lambda: [opened[0][int(index)] for index in batches.examples(batches.total_steps)])
    parts = {"open": opening, "order": ordering, "fetch": fetching}
    return {f"{name}CpuSeconds": part["cpuSeconds"] for name, part in parts.items()} | {
        "wallSeconds": round(sum(part["wallSeconds"] for part in parts.values()), 3),
        "peakMiB": fetching["peakMiB"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="whose tokenizer and template to use; without it, only resuming")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            steps: dict[str, tuple[Callable[..., Figures], list[object]]] = {
                "MiB written": (write_files, [count]),
                **{f"read {suffix}": (read, [suffix]) for suffix in FORMATS},
                "prepare": (tokenize, [options.model]),
            }
            steps = steps if options.model else {}
            steps |= {"MiB of examples written": (write_examples, [count]), "resume": (resume, [])}
            for label, (step, arguments) in steps.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(step, folder, *arguments).result()
                print(json.dumps({"rows": count, "step": label, **figures}), flush=True)


if __name__ == "__main__":
    main()
