"""Our trainer and its peers on a volume whose reads and writes are throttled."""

import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness import contenders
from benchmarks.harness.work import share_examples
from tests import faultfs
from tests.runs import Folder, free_port, merged

OURS, WITHOUT, DCP = "steadytune", "steadytune without memory tiers", "torchrun and DCP `async_save`"
PEERS = (WITHOUT, DCP)
DLROVER = "DLRover's flash checkpoint"
"""A further peer, where it is installed."""
DLROVER_RUN = "dlrover.trainer.torch.main"
SHARED_MEMORY = Path("/dev/shm")


@contextmanager
def throttled(home, contender, bytes_per_second, cached):
    """The first start is not measured, so it gets the disk's own speed."""
    if not faultfs.available():
        raise SystemExit("A slow volume needs FUSE. Install fuse3, and allow /dev/fuse.")
    with faultfs.mounted(home.with_name(f"{home.name}, volume")) as mount, contender(mount) as started:
        started.all_ranks("waiting", 1)
        mount.set(bytes_per_second=bytes_per_second, cached=cached)
        yield started, mount


@contextmanager
def ours(home, spec, bytes_per_second, **environment):
    """The base model is on the volume too, and no read is cached. It leaves its tokens for `peer`."""

    def start(mount):
        shutil.copytree(spec["model"]["name"], mount.backing / "model")
        on_volume = merged(spec, {"model": {"name": str(mount.path / "model")}})
        return contenders.ours(home, on_volume, mount=mount, **environment)

    with throttled(home, start, bytes_per_second, cached=False) as (contender, mount):
        share_examples(contender)
        yield contender, mount


@contextmanager
def peer(who, home, spec, examples, bytes_per_second, **environment):
    """The base model is on the local disk, and a file is fetched from the volume only once."""

    def start(mount):
        if who == WITHOUT:
            saving = {"checkpoint": {"every": "1s", "memory": {"enabled": False, "everySteps": None}}}
            without = merged(merged(spec, {"checkpoint": {"memory": {}}}), saving)
            return contenders.ours(home, without, mount=mount, **environment)
        ranks = spec.get("nodes", 1)
        settings = {"model": spec["model"]["name"], "examples": examples, "volume": str(mount.path)}
        settings |= {
            "batch": spec["training"]["batchSize"] // ranks,
            "saver": "DcpAsync" if who == DCP else "DlRover",
        }
        runner = contenders.TORCHRUN if who == DCP else DLROVER_RUN
        return contenders.peer(home, "fsdp_dcp", settings, ranks, 1000, runner, **environment)

    with ExitStack() as stack:
        if who == DLROVER:
            environment["DLROVER_MASTER_ADDR"] = start_dlrovers_master(stack)
        yield stack.enter_context(throttled(home, start, bytes_per_second, cached=True))[0]


def start_dlrovers_master(stack):
    """With torch 2.13, its launcher fails to start one."""
    port = free_port()
    options = [f"--port={port}", "--node_num=1", "--job_name=bench", "--platform=local"]
    command = [sys.executable, "-m", "dlrover.python.master.main", *options]
    master = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    )
    stack.callback(master.kill)
    # Its snapshots outlive it.
    others = set(SHARED_MEMORY.glob("*_ckpt_shm_*"))
    stack.callback(lambda: [path.unlink() for path in set(SHARED_MEMORY.glob("*_ckpt_shm_*")) - others])
    return f"127.0.0.1:{port}"


def saves_of(contender):
    """The times of its commits."""
    return [
        each["time"]
        for each in contender.turns.heard("saved") or Folder(contender.home / "run").events("commit")
    ]
