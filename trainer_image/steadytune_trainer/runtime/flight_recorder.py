"""Takes the record that torch keeps of this rank's recent collectives."""

import json

import torch
import torch.distributed as dist


def dump(device: torch.device) -> str:
    """From any thread. torch's JSON with gloo's and NCCL's entries together, and the rank's `groups`."""
    c10d = torch._C._distributed_c10d
    trace, backends = json.loads(c10d._dump_fr_trace_json()), ["gloo"]  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)  # It queries events, and a new thread would do so on the first GPU.
        nccl = json.loads(c10d._dump_nccl_trace_json())  # type: ignore[attr-defined]
        trace = nccl | {"entries": trace.get("entries", []) + nccl.get("entries", [])}
        backends.append("nccl")
    names = list(dist.distributed_c10d._world.pg_names.values())
    return json.dumps(trace | {"groups": [f"{backend}:{name}" for backend in backends for name in names]})
