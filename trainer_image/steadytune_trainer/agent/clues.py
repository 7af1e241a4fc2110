"""Reads the clues of a worker that cannot speak for itself: its end, its stacks and its flight recorder."""

import json
import re
import signal

from steadytune.protocol import Collective
from steadytune.status.job import HOST_MEMORY_ADVICE, FailureKind
from steadytune_trainer.runtime import gpu_errors

# An exception in one of torch's own threads ends the process. This is what C++ then prints.
_UNCAUGHT = re.compile(r"what\(\): +(.*?)(?:\nException raised from|\nframe #0|\Z)", re.DOTALL)
_WATCHDOG = "watchdog thread terminated with exception: "
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_WAITS_FOR_PEERS = ("/torch/distributed/", "/runtime/group.py", "/script/side_group.py")


def explain_death(code: int, out_of_memory: bool, last_output: str) -> tuple[FailureKind, str]:
    """`out_of_memory` says that the kernel has killed a process of this pod for its memory."""
    if code >= 0:
        return FailureKind.CRASH, f"The worker exited with status {code}."
    if code == -signal.SIGKILL and out_of_memory:
        message = f"The kernel killed the worker for lack of host memory. {HOST_MEMORY_ADVICE}"
        return FailureKind.OUT_OF_MEMORY, message
    if code == -signal.SIGABRT and (uncaught := _UNCAUGHT.findall(last_output)):
        _, by_watchdog, reason = " ".join(uncaught[-1].split()).rpartition(_WATCHDOG)
        text = (
            f"NCCL's watchdog ended the worker: {reason}" if by_watchdog else f"The worker aborted: {reason}"
        )
        return gpu_errors.diagnose(text) or (FailureKind.CRASH, text)
    return FailureKind.CRASH, f"The worker was killed by signal {-code} ({signal.strsignal(-code)})."


def main_line(dump: str) -> tuple[str | None, bool]:
    """Where the main thread stands in a `faulthandler` dump, and whether it waits there for another rank."""
    # Threads are listed newest first, and frames innermost first.
    frame = _FRAME.search(dump.rpartition("(most recent call first)")[2])
    if frame is None:
        return None, False
    path, line, function = frame.groups()
    waits = any(part in path for part in _WAITS_FOR_PEERS)
    return f"{path.rpartition('site-packages/')[2]}:{line} in {function}", waits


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
