"""Injects faults at a chosen rank, phase and step. Python imports it when it is on PYTHONPATH.

A fault is a JSON file in the folder that STEADYTUNE_TEST_FAULTS names. It is renamed to `*.fired` when it
strikes. The product has no hook for this: the faults ride on its reports of which phase it enters.
The phases `send`, `write` and `allocate` are those of the agent that handles that rank's shard.
"""

import ctypes
import errno
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

WATCHDOG = """terminate called after throwing an instance of 'c10::DistBackendError'
  what():  [PG ID 0 Rank 1] Process group watchdog thread terminated with exception: NCCL error: \
unhandled cuda error, NCCL version 2.28.9
Exception raised from checkForNCCLErrors at ProcessGroupNCCL.cpp:1 (most recent call first):
frame #0: c10::Error::Error
"""


def hang_here():
    while True:
        time.sleep(1)


def refuse_pinning():
    """A real driver is given an address that it refuses. Without one, CUDA's part in a snapshot is played."""
    from unittest.mock import MagicMock, Mock

    import torch

    from steadytune_trainer.checkpoint.saving import mapping, snapshot

    if torch.cuda.is_available():
        snapshot.pin = lambda _, size, device, pin=snapshot.pin: pin(0, size, device)
        return
    runtime = Mock(cudaHostRegister=lambda *_: 2, cudaGetErrorString={2: "out of memory"}.get)
    for name in ("set_device", "Stream", "device", "stream"):
        setattr(torch.cuda, name, MagicMock())
    torch.cuda.cudart = lambda: runtime
    mapping.Snapshot = lambda layout, _, slot: snapshot.Snapshot(layout, torch.device("cuda", 0), slot)


def strike(fault, link, marker):
    import torch

    match fault["action"]:
        case "raise":
            raise ValueError("injected <b>error</b>")
        case "hardware":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        case "cuda-error":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        case "watchdog":  # What C++ does about an exception in NCCL's watchdog thread.
            os.write(2, WATCHDOG.encode())
            os.abort()
        case "use-gpu":
            link.heartbeat.gpu = fault["uuid"]
        case "device-assert":
            torch.zeros(1, device="cuda")[torch.tensor([7], device="cuda")].item()
        case "stuck-kernel":  # Python runs on, while the GPU stays in this kernel for minutes.
            torch.cuda._sleep(1 << 38)
        case "gpu-memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        case "host-memory":
            held = []
            while True:
                held.append(bytearray(b"x") * (64 << 20))
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            hang_here()
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "gate":  # Stands still, but not as if hung, until the test removes the marker or a stop comes.
            while marker.exists() and not (link.stop.requested and fault.get("untilStop", True)):
                time.sleep(0.02)
                link.tick()
        case "slow":  # Each linear layer from now on.
            forward = torch.nn.Linear.forward
            torch.nn.Linear.forward = lambda self, x: (time.sleep(fault["seconds"]), forward(self, x))[1]
        case "kill-in-copy":  # Of the next snapshot, when half of the state is in its slot.
            from steadytune_trainer.checkpoint.saving.snapshot import ShardLayout

            def copy_half(layout, start, destination, copy=ShardLayout.copy):
                copy(layout, start, destination[: len(destination) // 2])
                marker.with_suffix(".copying").touch()
                os.kill(os.getpid(), signal.SIGKILL)

            ShardLayout.copy = copy_half
        case "kill-in-restore":
            from steadytune_trainer.checkpoint.restoring import load

            load._copy = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        case "slow-download":  # A library call that tells us nothing, and only trickles into a file.
            with marker.with_suffix(".part").open("wb", buffering=0) as file:
                for _ in range(fault["seconds"] * 2):
                    file.write(bytes(8192))
                    time.sleep(0.5)
        case "poison":  # The next optimizer step leaves a moment that is not finite.
            from steadytune_trainer.train.optimizer import Optimizer

            def poison(optimizer, *arguments, step=Optimizer.step):
                step(optimizer, *arguments)
                name = next(name for name in optimizer.state if name.endswith("exp_avg_sq"))
                optimizer.state[name].fill_(float("inf"))

            Optimizer.step = poison
        case "list-imports":  # Those since the worker stood by.
            marker.write_text("\n".join(sorted(sys.modules.keys() - link.standby_modules)))
        case "patient":  # Each step waits for the replica of the one before.
            from steadytune_trainer.checkpoint.saving import transfers

            transfers.BRIEF_SECONDS = 600
        case "no-pinning":
            refuse_pinning()
        case "room":  # The pod's limit leaves room for so many times its share of the state.
            from steadytune_trainer.preflight.tiers import SPARE_SHARE, TierPlan

            def limited(spec, estimate, _, of=TierPlan.of):
                spare = fault["states"] * estimate.snapshot_bytes / SPARE_SHARE
                return of(spec, estimate, estimate.process_bytes + int(spare))

            TierPlan.of = limited


def share_one_gpu(assignment):
    """Each rank takes the first GPU, as a pod would. NCCL refuses that only within one host."""
    assignment.rank_on_host, assignment.ranks_on_host = 0, 1
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{assignment.rank}"


def due(folder, rank, phase, step):
    """The faults that strike here, each with its marker."""
    for path in sorted(folder.glob("*.json")):
        try:
            fault = json.loads(path.read_text())
            if (fault["rank"], fault["phase"]) != (rank, phase) or step < fault["step"]:
                continue
            if not fault.get("always"):  # First, as the test may kill this process once it sees the marker.
                path.unlink()
            marker = path.with_suffix(".fired")
            marker.write_text(str(step))
        except FileNotFoundError:  # Another rank's, and it has just struck.
            continue
        yield fault, marker


def use_own_mount(mounts):
    """From here on, this node and its workers see the volume through the mount with their index."""
    index, new_mount_namespace = json.loads(os.environ["STEADYTUNE_AGENT"])["index"], 0x20000
    assert ctypes.CDLL(None).unshare(new_mount_namespace) == 0
    subprocess.run(["mount", "--bind", mounts / str(index), mounts / "driver"], check=True)


def install_in_agent(folder):
    from steadytune_trainer.runtime import memory
    from steadytune_trainer.tiers.client import Peer
    from steadytune_trainer.tiers.slots import Slots
    from steadytune_trainer.tiers.writer import Writer

    def strike_agent(phase, rank, step):
        for fault, marker in due(folder, rank, phase, step):
            match fault["action"]:
                case "kill":  # A container's first process cannot signal itself. Its workers follow it.
                    os._exit(128 + signal.SIGKILL)
                case "gate":
                    while marker.exists():
                        time.sleep(0.02)
                case "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                case "slow":
                    yield fault["seconds"]
                case "no-memory":
                    memory.available_bytes = lambda: 1000

    def fill(peer, note, slot, fill=Peer.fill):
        time.sleep(sum(strike_agent("send", note.shard.rank, note.shard.snapshot.step)))
        return fill(peer, note, slot)

    def reserve(slots, request, reserve=Slots.reserve):
        time.sleep(sum(strike_agent("allocate", request.shard.rank, request.shard.snapshot.step)))
        return reserve(slots, request)

    def write(writer, record, path, blocks, size, write=Writer._write):
        def in_halves():
            """So the fault strikes in the middle of the file."""
            first, step = next(blocks), int(re.search(r"\d+", path.parent.name)[0])
            yield first[: len(first) // 2]
            seconds = sum(strike_agent("write", record.receipt.rank, step))
            for block in itertools.chain([first[len(first) // 2 :]], blocks):
                time.sleep(seconds)
                yield block
                time.sleep(seconds)

        return write(writer, record, path, in_halves(), size)

    Peer.fill, Slots.reserve, Writer._write = fill, reserve, write


def install(folder):
    from steadytune_trainer.runtime.link import Link
    from steadytune_trainer.worker import successor
    from steadytune_trainer.worker.connection import Connection

    enter, wait_for_assignment = Link.enter, Connection.wait_for_assignment

    def remember_rank(connection):
        assignment = wait_for_assignment(connection)
        connection.link.rank, connection.link.standby_modules = assignment.rank, set(sys.modules)
        if "STEADYTUNE_TEST_ONE_GPU" in os.environ:
            share_one_gpu(assignment)
        return assignment

    def enter_and_strike(link, phase, *args, **kwargs):
        enter(link, phase, *args, **kwargs)
        for fault, marker in due(folder, link.rank, phase, link.heartbeat.step):
            strike(fault, link, marker)

    if "STEADYTUNE_TEST_GPU_RUNTIME" in os.environ:  # The start of a path that every worker has open.
        successor.GPU_RUNTIMES = (os.environ["STEADYTUNE_TEST_GPU_RUNTIME"],)
    Link.enter, Connection.wait_for_assignment = enter_and_strike, remember_rank


if "STEADYTUNE_TEST_FAULTS" in os.environ:
    if "steadytune_trainer.worker" in sys.orig_argv:
        install(Path(os.environ["STEADYTUNE_TEST_FAULTS"]))
    elif any(each.endswith(("steadytune_trainer.agent", "steadytune-agent")) for each in sys.orig_argv):
        if "STEADYTUNE_TEST_MOUNTS" in os.environ:
            use_own_mount(Path(os.environ["STEADYTUNE_TEST_MOUNTS"]))
        install_in_agent(Path(os.environ["STEADYTUNE_TEST_FAULTS"]))
