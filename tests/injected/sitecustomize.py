"""Injects faults into workers, at a chosen rank, phase and step. Python imports it when it is on PYTHONPATH.

A fault is a JSON file in the folder that STEADYTUNE_TEST_FAULTS names. It is renamed to `*.fired` when it
strikes. The product has no hook for this: the faults ride on its reports of which phase it enters.
"""

import ctypes
import json
import os
import signal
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

    from steadytune_trainer.checkpoint import snapshot, writer

    if torch.cuda.is_available():
        snapshot.pin = lambda _, size, device, pin=snapshot.pin: pin(0, size, device)
        return
    runtime = Mock(cudaHostRegister=lambda *_: 2, cudaGetErrorString={2: "out of memory"}.get)
    for name in ("set_device", "Stream", "device", "stream"):
        setattr(torch.cuda, name, MagicMock())
    torch.cuda.cudart = lambda: runtime
    writer.Snapshot = lambda layout, _, whole: snapshot.Snapshot(layout, torch.device("cuda", 0), whole)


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
        case "slow-writes":
            write = os.pwrite
            os.pwrite = lambda *arguments: (time.sleep(fault["seconds"]), write(*arguments))[1]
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
        case "no-pinning":
            refuse_pinning()
        case "no-memory":
            from steadytune_trainer.runtime import memory

            memory.available_bytes = lambda: 1000


def share_one_gpu(assignment):
    """Each rank takes the first GPU, as a pod would. NCCL refuses that only within one host."""
    assignment.rank_on_host, assignment.ranks_on_host = 0, 1
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{assignment.rank}"


def install(folder):
    from steadytune_trainer.runtime.link import Link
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
        for path in sorted(folder.glob("*.json")):
            try:
                fault = json.loads(path.read_text())
                here = (fault["rank"], fault["phase"]) == (link.rank, phase)
                if not here or link.heartbeat.step < fault["step"]:
                    continue
                marker = path.with_suffix(".fired")
                marker.write_text(str(link.heartbeat.step))
                if not fault.get("always"):
                    path.unlink()
            except FileNotFoundError:  # Another rank's, and it has just struck.
                continue
            strike(fault, link, marker)

    def connect_and_idle(connection, *arguments, connect=Connection.__init__):
        connect(connection, *arguments)
        while not connection._assigned:
            time.sleep(0.02)

    if "STEADYTUNE_TEST_COLD_STANDBY" in os.environ:
        Connection.__init__ = connect_and_idle
    Link.enter, Connection.wait_for_assignment = enter_and_strike, remember_rank


if "steadytune_trainer.worker" in sys.orig_argv and "STEADYTUNE_TEST_FAULTS" in os.environ:
    install(Path(os.environ["STEADYTUNE_TEST_FAULTS"]))
