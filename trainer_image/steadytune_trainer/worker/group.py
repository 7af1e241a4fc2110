"""The ranks of an attempt. Every method here is collective: all ranks call it, from their main threads."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from steadytune.errors import BadInput
from steadytune_trainer.model.grid import Grid
from steadytune_trainer.wire import Assignment

T = TypeVar("T")

# Longer than any hangTimeout or download, so that the agents name a hang before torch can mask it.
TIMEOUT = timedelta(days=7)


class Group:
    def __init__(self, assignment: Assignment) -> None:
        self.rank, self.size = assignment.rank, assignment.ranks
        self.is_leader = self.rank == 0
        self.device = _choose_device(assignment)
        launch = assignment.launch
        server = dist.TCPStore(
            launch.leader_address,
            launch.store_port,
            is_master=self.is_leader,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=assignment.store_socket if self.is_leader else None,
        )
        # A straggler from an earlier attempt reaches the same port, but never these keys.
        self.store = dist.PrefixStore(f"{assignment.job_uid}/{assignment.attempt}", server)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=self.store, rank=self.rank, world_size=self.size, timeout=TIMEOUT
        )

    def arrange(self, grid: Grid) -> DeviceMesh:
        sizes = {"replicas": grid.replicas, "shards": grid.shards, "tensor": grid.tensor}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # They do not inherit it.
            dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
        return mesh

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on the leader alone, and returns its result everywhere."""
        result: T = self.broadcast(work() if self.is_leader else None)
        return result

    def broadcast(self, value: object = None) -> Any:
        """The leader's value."""
        box = [value]
        dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def sum(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum(flag)[0] > 0


def _choose_device(assignment: Assignment) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < assignment.ranks_on_host:
        raise BadInput(
            f"spec.processesPerNode: {assignment.ranks_on_host} workers on this machine need a GPU each, and "
            f'it has {count}. Lower it or spec.nodes, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    torch.cuda.set_device(assignment.rank_on_host)
    return torch.device("cuda", assignment.rank_on_host)


def dump_flight_recorder(destination: Path) -> None:
    """Not collective. Writes the record that torch keeps of this rank's recent collectives."""
    c10d = torch._C._distributed_c10d
    name = "_dump_nccl_trace_json" if torch.cuda.is_initialized() else "_dump_fr_trace_json"
    with suppress(OSError):
        destination.write_bytes(getattr(c10d, name)())


def choose_threads(assignment: Assignment, recorded: int | None) -> int:
    """Not collective. The count changes the order of sums, so a resumed run keeps the recorded one."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return recorded or max(1, len(os.sched_getaffinity(0)) // assignment.ranks_on_host)
