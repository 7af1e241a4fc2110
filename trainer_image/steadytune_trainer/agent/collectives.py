"""Reads a rank's flight recorder."""

import json

from steadytune.protocol import Collective


def last_entered(trace: str) -> list[Collective]:
    """The last collective that the rank entered in each of its process groups.

    NCCL only queues a collective, and Python runs on. The rank has entered it once its GPU has started it.
    """
    record = json.loads(trace)
    entries = [each for each in record.get("entries", []) if not each["is_p2p"]]
    # gloo records no starts, nor does NCCL without TORCH_NCCL_ENABLE_TIMING. Then the call has to do.
    timed = any(each["time_discovered_started_ns"] for each in entries)
    last = {group: Collective(group=group) for group in record["groups"]}
    for entry in entries:
        backend, _, operation = entry["profiling_name"].partition(":")
        if timed and backend == "nccl" and entry["state"] == "scheduled":
            continue
        group = f"{backend}:{entry['process_group'][0]}"
        last[group] = Collective(
            group=group,
            number=entry["collective_seq_id"],
            operation=operation.strip("_").removesuffix("_base"),
            pending=not (entry["retired"] or entry["state"] == "completed"),
        )
    return list(last.values())
