"""How fast and how large the operator is with many jobs, and with one large job.

    python -m benchmarks.scale.operator_scale [JOBSxPODS ...]

The API server, etcd and the operator are real. Kubelets and agents are simulated in this process.
"""

import argparse
import gc
import math
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from steadytune.protocol import Action
from tests.e2e.commands import wait_for
from tests.e2e.simulated import control_plane
from tests.e2e.simulated.jobs import Job
from tests.e2e.simulated.nodes import Nodes

STEADY_SECONDS = SCRAPE_SECONDS = 12
# The operator slows down a job that fails more often than this in a row.
FAILURES_PER_JOB = 30
FAILURES = 100


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def status_writes(plane: control_plane.ControlPlane) -> int:
    """As the API server counts them."""
    line = r'^apiserver_request_total\{.*resource="finetunejobs".*subresource="status".*\} (\d+)$'
    return sum(map(int, re.findall(line, plane.kubectl("get", "--raw", "/metrics"), re.MULTILINE)))


@contextmanager
def scraped(operator: control_plane.Operator) -> Iterator[None]:
    """As by Prometheus, since a scrape competes with the passes."""
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(SCRAPE_SECONDS):
            operator.metrics()

    (thread := threading.Thread(target=scrape)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def time_restart(job: Job, rng: random.Random) -> tuple[float, float]:
    """From an agent's having a failure to report until the last agent is told to halt, and to run again."""
    status = job.until(lambda status: status["phase"] == "Running", "the job to train")
    agents = [job.nodes.agents[name] for name in status["pods"]]
    wanted = status["attempt"]["number"] + 1, Action.RUN
    began = time.monotonic()
    job.nodes.do(rng.choice(agents).fail)
    wait_for(
        lambda: all((a.state.attempt, a.state.action) == wanted for a in agents), "a restart", every=0.02
    )
    halted, restarted = (max(agent.orders[place][1] for agent in agents) for place in (-2, -1))
    return halted - began, restarted - began


def measure(folder: Path, job_count: int, pod_count: int) -> list[str]:
    with (
        control_plane.open_control_plane(folder) as plane,
        Nodes(plane) as nodes,
        closing(control_plane.Operator(plane).start()) as operator,
        scraped(operator),
    ):
        spec = {"nodes": pod_count, "resources": {"limits": {"nvidia.com/gpu": 8}}}
        namespace, began = plane.namespace(), time.monotonic()
        jobs = [Job(plane, nodes, namespace, f"job-{number}", **spec) for number in range(job_count)]
        for job in jobs:
            wait_for(lambda job=job: job.status().get("phase") == "Running", "the jobs to start", timeout=300)
        start_seconds = time.monotonic() - began

        process = psutil.Process(operator.process.pid)
        writes, began = status_writes(plane), time.monotonic()
        process.cpu_percent()
        time.sleep(STEADY_SECONDS)
        cpu, elapsed = process.cpu_percent(), time.monotonic() - began
        between_writes = elapsed * job_count / (status_writes(plane) - writes)

        rng, failures = random.Random(0), min(FAILURES_PER_JOB * job_count, FAILURES)
        gc.disable()  # A collection in this process would count as the operator's delay.
        delays = [time_restart(jobs[number % job_count], rng) for number in range(failures)]
        gc.enable()
        halts, restarts = zip(*delays, strict=True)
        peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
        assert sum(job.status()["restarts"] for job in jobs) == failures, "a restart without a failure"
    return [
        f"{job_count} x {pod_count}",
        f"{start_seconds:.0f} s",
        str(failures),
        f"{percentile(halts, 0.99):.2f} s",
        *(f"{percentile(restarts, share):.2f} s" for share in (0.5, 0.99)),
        f"{int(peak_kib) * 1024 / 1e6:.0f} MB",
        f"{cpu:.0f}%",
        f"{between_writes:.1f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", metavar="JOBSxPODS", default=["20x2", "200x2", "1x26", "1x256"])
    arguments = parser.parse_args()
    if not all(re.fullmatch(r"[1-9]\d*x[1-9]\d*", size) for size in arguments.sizes):
        parser.error("write sizes like 200x2")
    if not control_plane.is_installed():
        sys.exit(control_plane.MISSING)
    print("| Jobs x pods | All running | Failures | Halt: p99 | Run: median | Run: p99 |", end="")
    print(" Peak RSS | CPU | Write every |")
    print("|---" * 9 + "|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            job_count, pod_count = map(int, size.split("x"))
            print(f"| {' | '.join(measure(Path(folder), job_count, pod_count))} |", flush=True)


if __name__ == "__main__":
    main()
