"""`validate`'s estimate of a GPU's tensors, beside the peak that torch's tracker counts on the fake GPU.

Run it as `python -m benchmarks.scale.tracked_memory`. It needs no GPU and no weights, and takes
about five minutes. Each rank gets 12 examples of 256 to 1,024 tokens.
"""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.harness.work import llama_config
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


def compare(folder, kind, nodes, gpus, tensor, recomputed):
    # Every rank gets the same lengths, so that the first one is as full as any.
    lengths = random.Random(0).choices(range(256, 1025), k=EXAMPLES_PER_RANK) * (nodes * gpus // tensor)
    job = {
        "model": {"name": str(folder)} | ({"quantization": {}} if kind == "QLoRA" else {}),
        "data": {"train": "unread"},
        "training": {
            "batchSize": len(lengths),
            "tensorParallel": tensor,
            "activationCheckpointing": recomputed,
        },
        "nodes": nodes,
        "processesPerNode": gpus,
    } | ({} if kind == "full" else {"lora": {}})
    return planned_and_tracked(job, lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["8b", "70b"], help="the jobs of one size")
    parser.add_argument("--model", type=Path, help="a folder with a config.json, to try in the Llama's place")
    options = parser.parse_args()
    print("| Job | GPUs | Recomputed | Layout | Estimate | Tracker | Difference |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as home:
        for size, kind, nodes, gpus, tensor in (job for job in JOBS if options.only in (None, job[0])):
            llama_config(size).save_pretrained(home)
            name = f"{options.model.name if options.model else size.upper()} {kind}"
            for recomputed in (False, True):
                plan, peak = compare(options.model or home, kind, nodes, gpus, tensor, recomputed)
                total = plan.memory.total
                row = name, nodes * gpus, "yes" if recomputed else "no", plan.grid.describe()
                figures = f"{total / 1e9:.1f} GB", f"{peak / 1e9:.1f} GB", f"{total / peak - 1:+.1%}"
                print("|", " | ".join(map(str, row + figures)), "|", flush=True)


if __name__ == "__main__":
    main()
