"""What the kit runs on."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGES = ("torch", "transformers", "triton", "peft", "bitsandbytes", "trl", "liger-kernel")
PATIENCE_SECONDS = 90
# In a process of its own, which holds no GPU memory afterwards, and can be given up if the driver hangs.
_ASK_TORCH = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
found = {"gpus": [{"name": each.name, "bytes": each.total_memory} for each in cards]}
if found["gpus"]:
    found |= {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    try:
        import pynvml
        pynvml.nvmlInit()
        found["driver"] = pynvml.nvmlSystemGetDriverVersion()
    except Exception as error:
        found["driver"] = f"unknown ({error})"
print(json.dumps(found))
"""


def check_python() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise SystemExit(f"The kit needs Python 3.11 or newer, and this is {platform.python_version()}.")
    if lacking := [
        name for name in ("torch", "transformers", "psutil") if not importlib.util.find_spec(name)
    ]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(lacking)}. Run the kit with a Python that has them."
        )


def gpus() -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SystemExit(f"torch did not list the GPUs in {PATIENCE_SECONDS} s. Try nvidia-smi.") from None
    found: dict[str, Any] = {"gpus": []} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    if not found["gpus"]:
        advice = "torch sees no GPU here. Check nvidia-smi, or add --rehearse to try the kit on the CPU."
        raise SystemExit(f"{done.stderr}{advice}")
    return found


def host(site: Path) -> dict[str, Any]:
    path = [str(site), *sys.path]
    found = {
        name: next(iter(importlib.metadata.distributions(name=name, path=path)), None) for name in PACKAGES
    }
    return {
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        **{name: each.version for name, each in found.items() if each},
    }
