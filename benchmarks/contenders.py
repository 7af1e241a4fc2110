"""Starts trainers as their users would, ours and the peers, and watches them through their turns."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import turns
from tests import tiny
from tests.runs import COMMAND, free_port

HERE = Path(__file__).parent
PATIENCE_SECONDS = 1800
IDLE_CORES = 0.15
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Contender:
    """A context manager, which ends all that it started."""

    def __init__(self, home, command, ranks, environment):
        self.home, self.ranks, self.turns = home, ranks, turns.Turns(home)
        self.turns.allow(0)
        path = os.pathsep.join(
            filter(None, [str(HERE / "inside"), str(HERE.parent), os.getenv("PYTHONPATH")])
        )
        environment = os.environ | {turns.VARIABLE: str(home), "PYTHONPATH": path} | environment
        with (home / "output").open("w") as output:
            self._process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def family(self):
        return (
            [self._process, *self._process.children(recursive=True)] if self._process.poll() is None else []
        )

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{self.home.name} gave out:\n{(self.home / 'output').read_text()[-4000:]}")
            time.sleep(0.1)
        return value

    def all_ranks(self, what, step, since=0):
        """Waits until every rank has said so, and returns their lines."""
        self.until(lambda: len(self.turns.heard(what, since, step=step)) >= self.ranks)
        return self.turns.heard(what, since, step=step)

    def take_step(self, step):
        """Its seconds, and the line of the rank that was last."""
        self.all_ranks("waiting", step)
        began = time.time()
        self.turns.allow(step)
        last = self.all_ranks("done", step)[-1]
        return last["time"] - began, last

    def settle(self):
        """Waits until its imports and saves no longer take the cores from another's turn."""

        def cpu_seconds():
            total = 0
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    total += sum(process.cpu_times()[:2])
            return total

        def is_idle():
            before = cpu_seconds()
            time.sleep(1)
            return cpu_seconds() - before < IDLE_CORES

        self.until(is_idle)

    def memory(self):
        """The sum of the ranks' peak resident bytes, and its other processes' proportional share."""
        ranks = {line["pid"] for line in self.turns.heard("done")}
        fields = (
            line.split() for pid in ranks for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        peaks = sum(int(field[1]) * 1024 for field in fields if field[0] == "VmHWM:")
        return peaks, sum(each.memory_full_info().pss for each in self.family() if each.pid not in ranks)


def ours(home, spec, hook="stepwise", **environment):
    home.mkdir(parents=True)
    job = tiny.write_job(home / "job.yaml", spec)
    environment["STEADYTUNE_BENCH_HOOK"] = f"benchmarks.inside.{hook}"
    command = [COMMAND, "run", job, "--output", home / "run"]
    return Contender(home, command, spec.get("processesPerNode", 1), environment)


def peer(home, script, settings, ranks=1, restarts=0, **environment):
    """Under torchrun if it needs it, with as many threads for each rank as ours has."""
    home.mkdir(parents=True)
    launcher = []
    if ranks > 1 or restarts:
        endpoint = f"127.0.0.1:{free_port()}"
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
        # Without these, its restarts hang.
        launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    environment = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))} | environment
    command = [sys.executable, *launcher, "-m", f"benchmarks.peers.{script}", json.dumps(settings)]
    return Contender(home, command, ranks, environment)
