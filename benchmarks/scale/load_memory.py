"""How much memory a rank takes to load a model of a billion parameters, and to resume.

Run it as `python -m benchmarks.scale.load_memory`; it needs GNU time and 16 GB of memory.

A real `steadytune run` trains LoRA on four ranks. It is held once it has loaded and again a step
later, and each worker's peak resident memory is read from the kernel. That counts mapped files too.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests import runs, tiny
from tests.runs import COMMAND, Run, steadytune

RANKS = 4
runs.PATIENCE_SECONDS = 1800
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "vocab_size": 32000,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}


def peaks(workers: list[psutil.Process]) -> list[float]:
    texts = [Path(f"/proc/{worker.pid}/status").read_text() for worker in workers]
    return [int(re.findall(r"VmHWM:\s+(\d+)", text)[0]) * 1024 / 1e9 for text in texts]


def attempt(run: Run, step: int) -> tuple[list[float], list[float]]:
    """Peaks once the weights and any checkpoint are loaded, and once `step` is taken and saved."""
    after_loading = {"phase": "probing"} if step == 1 else {"step": step}
    before = [run.faults.add("gate", rank, **after_loading) for rank in range(RANKS)]
    run.faults.add("gate", 0, step=step + 1)
    try:
        run.start()
        for gate in before:
            run.reach(gate)
        family = psutil.Process(run.process.pid).children(recursive=True)
        workers = [each for each in family if "steadytune_trainer.worker" in each.cmdline()]
        loaded = peaks(workers)
        for gate in before:
            gate.unlink()
        run.committed(step)
        return loaded, peaks(workers)
    finally:
        run.kill()
        run.faults.clear()


def show(name: str, values: list[float]) -> None:
    print(
        f"{name:<44}{min(values):.2f} to {max(values):.2f} GB"
        if values[1:]
        else f"{name:<44}{values[0]:.2f} GB"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        spec = {
            "model": {"name": str(tiny.build_model(home / "small"))},
            "lora": {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
            "data": {"train": str(tiny.write_data(home / "rows.jsonl"))},
            "training": {"batchSize": RANKS},
            "checkpoint": {"everySteps": 1},
            "processesPerNode": RANKS,
        }
        show("A worker with a tiny model, loaded", attempt(Run(home / "idle", spec), 1)[0])

        spec["model"] = {"name": str(tiny.build_model(home / "large", dtype="bfloat16", **SIZES))}
        run = Run(home / "job", spec)
        for label, step in (("Fresh start", 1), ("Resume", 2)):
            loaded, trained = attempt(run, step)
            show(f"{label}, loaded", loaded)
            show(f"{label}, a step and a save later", trained)

        plan = json.loads(steadytune("validate", run.home / "job.yaml", "--json", check=True).stdout)
        show(f"The model's {plan['parameters']:,} weights in fp32", [4 * plan["parameters"] / 1e9])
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
