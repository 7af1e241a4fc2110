"""`validate`'s estimate of a GPU's tensors, beside the peak that torch's tracker counts on the fake GPU.

Run it as `python -m benchmarks.scale.tracked_memory`. It needs no GPU and no weights, and takes
about five minutes. Each rank gets 12 examples of 256 to 1,024 tokens. With `--recent`, it takes
twelve recent models in place of the Llamas.
"""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.harness.work import llama_config
from tests.fake_gpu import recent
from tests.fake_gpu.memory import planned_and_tracked

EXAMPLES_PER_RANK = 12
# The size of the Llama, what is trained, the nodes, the GPUs in each, and tensorParallel.
JOBS = [
    ("8b", "full", 1, 8, 1),
    ("8b", "LoRA", 1, 1, 1),
    ("8b", "QLoRA", 1, 1, 1),
    ("8b", "QLoRA", 1, 2, 2),
    ("70b", "full", 4, 8, 1),
    ("70b", "LoRA", 2, 8, 1),
    ("70b", "QLoRA", 1, 8, 1),
]
# What is trained of a recent model, and whether its blocks are recomputed.
RECENT_JOBS = [("LoRA", False), ("QLoRA", True)]
PASS_TOKENS = 4096


def job_of(folder, kind, lengths, **training):
    return {
        "model": {"name": str(folder)} | ({"quantization": {}} if kind == "QLoRA" else {}),
        "data": {"train": "unread"},
        "training": {"batchSize": len(lengths), **training},
    } | ({} if kind == "full" else {"lora": {}})


def compare(name, job, lengths):
    plan, peak = planned_and_tracked(job, lengths)
    total, weights = plan.memory.total, plan.memory.weights
    recomputed = "yes" if job["training"]["activationCheckpointing"] else "no"
    row = name, plan.grid.data * plan.grid.tensor, recomputed, plan.grid.describe()
    sizes = f"{total / 1e9:.1f} GB", f"{peak / 1e9:.1f} GB"
    differences = f"{total / peak - 1:+.1%}", f"{(total - weights) / (peak - weights) - 1:+.1%}"
    print("|", " | ".join(map(str, row + sizes + differences)), "|", flush=True)


def compare_llamas(home, options):
    for size, kind, nodes, gpus, tensor in (job for job in JOBS if options.only in (None, job[0])):
        llama_config(size).save_pretrained(home)
        name = f"{options.model.name if options.model else size.upper()} {kind}"
        # Every rank gets the same lengths, so that the first one is as full as any.
        lengths = random.Random(0).choices(range(256, 1025), k=EXAMPLES_PER_RANK) * (nodes * gpus // tensor)
        for recomputed in (False, True):
            training = {"tensorParallel": tensor, "activationCheckpointing": recomputed}
            job = job_of(options.model or home, kind, lengths, **training)
            compare(name, job | {"nodes": nodes, "processesPerNode": gpus}, lengths)


def compare_recent(home, options):
    lengths = [options.row] * max(1, PASS_TOKENS // options.row)
    for name in options.recent or recent.MODELS:
        recent.write_config(home, name, whole=not options.few_blocks)
        for kind, recomputed in RECENT_JOBS:
            if options.kind in (None, kind):
                job = job_of(home, kind, lengths, activationCheckpointing=recomputed or options.recomputed)
                compare(f"{name} {kind}", job, lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["8b", "70b"], help="the jobs of one size")
    parser.add_argument("--model", type=Path, help="a folder with a config.json, to try in the Llama's place")
    group = parser.add_argument_group("recent models, each on one GPU however large it is")
    group.add_argument("--recent", nargs="*", choices=list(recent.MODELS), help="these, or all of them")
    group.add_argument("--kind", choices=[kind for kind, _ in RECENT_JOBS], help="only that job")
    group.add_argument("--row", type=int, default=2000, help="the tokens in each example")
    group.add_argument("--recomputed", action="store_true", help="with LoRA too, and not only with QLoRA")
    group.add_argument("--few-blocks", action="store_true", help="only enough to have one of each kind")
    options = parser.parse_args()
    print("| Job | GPUs | Recomputed | Layout | Estimate | Tracker | Difference | Without the weights |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as home:
        (compare_llamas if options.recent is None else compare_recent)(Path(home), options)


if __name__ == "__main__":
    main()
