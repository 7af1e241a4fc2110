"""How much memory a rank takes to load a model of a billion parameters, and to resume.

Run it as `python -m benchmarks.load_memory`; it needs GNU time and 12 GB of memory.

A real `steadytune run` trains LoRA on four ranks. It is held before its first step and again two steps
later, and each worker's peak resident memory is read from the kernel. That counts mapped files too.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests import runs, tiny
from tests.runs import COMMAND, Run, steadytune

RANKS = 4
runs.PATIENCE_SECONDS = 1800
SIZES = {"hidden_size": 2048, "num_hidden_layers": 22, "num_attention_heads": 32, "vocab_size": 32000}
MODELS = {
    "llama": SIZES | {"intermediate_size": 5632, "num_key_value_heads": 4},
    "mixtral": SIZES | {"intermediate_size": 704, "num_key_value_heads": 4, "num_local_experts": 8},
}


def peaks(run: Run) -> list[float]:
    texts = [Path(f"/proc/{run.worker(rank).pid}/status").read_text() for rank in range(RANKS)]
    return [int(re.findall(r"VmHWM:\s+(\d+)", text)[0]) * 1024 / 1e9 for text in texts]


def attempt(run: Run, first: int, attempts: int) -> tuple[list[float], list[float]]:
    """Peaks once loaded, and after two steps and their saves."""
    before = [run.faults.add("gate", rank, step=first) for rank in range(RANKS)]
    after = run.faults.add("gate", 0, step=first + 2)
    try:
        run.start()
        for gate in before:
            run.reach(gate)
        run.until(lambda: len(run.events("start")) == attempts, "the start was logged")
        loaded = peaks(run)
        for gate in before:
            gate.unlink()
        run.reach(after)
        run.committed(first + 1)
        return loaded, peaks(run)
    finally:
        run.kill()


def show(name: str, values: list[float]) -> None:
    print(
        f"{name:<44}{min(values):.2f} to {max(values):.2f} GB"
        if values[1:]
        else f"{name:<44}{values[0]:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=MODELS, default="llama")
    architecture = parser.parse_args().architecture
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        spec = {
            "model": {"name": str(tiny.build_model(home / "small"))},
            "lora": {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
            "data": {"train": str(tiny.write_data(home / "rows.jsonl"))},
            "training": {"batchSize": RANKS, "precision": "bf16"},
            "checkpoint": {"everySteps": 1},
            "processesPerNode": RANKS,
        }
        show("A worker with a tiny model, loaded", attempt(Run(home / "idle", spec), 1, 1)[0])

        sizes = MODELS[architecture] | {"tie_word_embeddings": False, "initializer_range": 0.02}
        spec["model"] = {"name": str(tiny.build_model(home / "large", architecture, "bfloat16", **sizes))}
        run = Run(home / "job", spec)
        for label, first, attempts in (("Fresh start", 1, 1), ("Resume", 3, 2)):
            loaded, trained = attempt(run, first, attempts)
            show(f"{label}, loaded", loaded)
            show(f"{label}, two steps and saves later", trained)

        plan = json.loads(steadytune("validate", run.home / "job.yaml", "--json", check=True).stdout)
        show(f"The model's {plan['parameters']:,} parameters", [2 * plan["parameters"] / 1e9])
        show("validate's estimate for a rank's tensors", [sum(plan["rankMemory"].values()) / 1e9])
        print(
            f"A checkpoint: {run.details('commit', 'bytes')[-1]:,} bytes, planned {plan['checkpointBytes']:,}"
        )
        command = [
            "/usr/bin/time",
            "-f",
            "%M",
            COMMAND,
            "export",
            run.path,
            "--merge",
            "--output",
            home / "out",
        ]
        kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()[-1]
        show("steadytune export --merge", [int(kilobytes) * 1024 / 1e9])


if __name__ == "__main__":
    main()
