"""Our trainer and its peers on a volume whose reads and writes are throttled."""

import shutil
from contextlib import contextmanager

from benchmarks import contenders
from benchmarks.work import share_examples
from tests import faultfs
from tests.runs import Folder, merged

OURS, WITHOUT, DCP = "steadytune", "steadytune without memory tiers", "torchrun and DCP `async_save`"
PEERS = (WITHOUT, DCP)
DLROVER = "DLRover's flash checkpoint"
"""A further peer, where it is installed."""


@contextmanager
def _volume(home, contender, bytes_per_second, cached):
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

    with _volume(home, start, bytes_per_second, cached=False) as (contender, mount):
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
        runner = contenders.TORCHRUN if who == DCP else "dlrover.trainer.torch.main"
        return contenders.peer(home, "fsdp_dcp", settings, ranks, 1000, runner, **environment)

    with _volume(home, start, bytes_per_second, cached=True) as (contender, _):
        yield contender


def saves_of(contender):
    """The times of its commits."""
    return [
        each["time"]
        for each in contender.turns.heard("saved") or Folder(contender.home / "run").events("commit")
    ]
