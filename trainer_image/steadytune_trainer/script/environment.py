"""What `torchrun` gives a script: its variables, and a store that outlives any rank."""

import os
import select
import signal
import socket
from contextlib import suppress

import torch
import torch.distributed as dist

from steadytune.api import CALLER_VARIABLE, ERROR_VARIABLE
from steadytune.protocol import CONFIG_VARIABLE
from steadytune.records import digest
from steadytune_trainer.runtime import nvml
from steadytune_trainer.runtime.wire import Assignment


def serve_store(address: str, channel: socket.socket) -> int:
    """Returns its port. It is served by a process of its own, until the agent hangs up on `channel`."""
    family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
    with socket.create_server((address, 0), family=family, backlog=4096) as listener:
        port: int = listener.getsockname()[1]
        if between := os.fork():
            os.waitpid(between, 0)
            return port
        try:
            if os.fork() == 0:  # As an orphan it is the agent's child, so the script never waits for it.
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, signal.SIG_IGN)
                options = {
                    "is_master": True,
                    "wait_for_workers": False,
                    "master_listen_fd": listener.fileno(),
                }
                _store = dist.TCPStore(address, port, **options)  # type: ignore[arg-type]
                waiting = select.poll()
                waiting.register(channel, select.POLLRDHUP)
                waiting.poll()
                os.killpg(0, signal.SIGKILL)
        finally:
            os._exit(0)


def enter(assignment: Assignment, store_port: int) -> None:
    spec, rank = assignment.launch.spec, assignment.rank
    node, place = divmod(rank, spec.workers_per_node)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": assignment.ranks,
        "LOCAL_RANK": place,
        "LOCAL_WORLD_SIZE": spec.workers_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": spec.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": assignment.ranks,
        "MASTER_ADDR": assignment.launch.leader_address,
        "MASTER_PORT": store_port,
        "TORCHELASTIC_RESTART_COUNT": assignment.attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": spec.recovery.max_restarts,
        "TORCHELASTIC_RUN_ID": digest(str(assignment.run_folder)),
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    for name in (CONFIG_VARIABLE, CALLER_VARIABLE, ERROR_VARIABLE):
        os.environ.pop(name, None)
    if assignment.ranks_on_host > 1 and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if not assignment.in_pod and spec.nodes > 1:
        _show_only_own_gpus(node, spec.workers_per_node)


def _show_only_own_gpus(node: int, workers: int) -> None:
    """The nodes of a local run share a machine, and each counts its GPUs from 0."""
    with suppress(KeyError):
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[node * workers :][:workers] or visible)
        return
    if (driver := nvml.find_driver()) and (own := range(driver.gpus)[node * workers :][:workers]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, own))
