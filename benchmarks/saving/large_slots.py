"""Whether an agent with 8 GB of slots keeps answering, through first snapshots, a restart and a resize.

This process is the driver of two real agents. Each worker trains a 230M-parameter Llama in full on one
thread, with a snapshot after every step. It needs 20 GB of memory.
"""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

from benchmarks.harness import contenders, figures, turns
from benchmarks.harness.work import job
from steadytune.protocol import CONFIG_VARIABLE, Action, AgentConfig, Launch, Order, Report, token_hash
from steadytune.spec.jobfile import parse_spec

TOKEN, UID = "token", "job"
STAGES = {"First snapshots": 1, "A restart": 1, "A resize to two nodes": 2}
SNAPSHOTS, ASK_SECONDS = 6, 0.02


class Agent:
    def __init__(self, pid, port):
        self.pid, self._port, self.waits = pid, port, []

    def call(self, route, order=None):
        body = order and order.model_dump_json().encode()
        address, began = f"http://127.0.0.1:{self._port}/{route}", time.monotonic()
        with urllib.request.urlopen(
            urllib.request.Request(address, body, {"Authorization": f"Bearer {TOKEN}"})
        ) as answer:
            report = Report.model_validate_json(answer.read())
        self.waits.append(time.monotonic() - began)
        if report.failure:
            raise SystemExit(f"The job has failed: {report.failure.message}")
        return report

    def until(self, condition):
        while not condition(report := self.call("report")):
            time.sleep(ASK_SECONDS)
        return report


@contextmanager
def _agent(home, index):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place = {"root": str(home), "run_folder": str(home / "run"), "local_socket": listener.fileno()}
        config = AgentConfig(job_uid=UID, token_hash=token_hash(TOKEN), index=index, workers=1, **place)
        environment = os.environ | contenders.ONE_THREAD | {CONFIG_VARIABLE: config.model_dump_json()}
        environment |= {turns.VARIABLE: str(home), "STEADYTUNE_BENCH_HOOK": "benchmarks.inside.stalls"}
        environment |= {"PYTHONPATH": contenders.PYTHON_PATH, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-P", "-m", "steadytune_trainer.agent"]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, env=environment, **options) as process:  # It ends with its input.
            yield Agent(process.pid, listener.getsockname()[1])


def _attempt(number, agents, spec):
    """Trains until the first agent has had so many snapshots."""
    port = agents[0].call("report").store_port
    launch = Launch(
        spec=parse_spec(spec | {"nodes": len(agents)}), leader_address="127.0.0.1", store_port=port
    )
    for index, agent in enumerate(agents):
        agent.call("order", Order(job_uid=UID, attempt=number, action=Action.RUN, launch=launch, index=index))
    seen = set()

    def has_enough(report):
        if report.progress and report.progress.snapshot:
            seen.add(report.progress.snapshot.snapshot)
        return len(seen) >= SNAPSHOTS

    source = agents[0].until(has_enough).progress.source
    for agent in agents:
        agent.call("order", Order(job_uid=UID, attempt=number, action=Action.HALT))
    for agent in agents:
        agent.until(lambda report: not report.running)
    return source


def measure(work):
    model = work.random_llama(work.llama or "230m")
    saving = {"everySteps": 10**6, "memory": {"everySteps": 1, "replicas": 0}}
    spec, results = job(model, work.made_up_rows(model, 64, 16), 2, 1, lora=False, checkpoint=saving), {}
    with ExitStack() as stack:
        agents = [stack.enter_context(_agent(work.home, index)) for index in range(2)]
        for agent in agents:
            agent.until(lambda report: report.warm and report.folder)
        for number, (stage, nodes) in enumerate(STAGES.items(), 1):
            agents[0].waits.clear()
            source = _attempt(number, agents[:nodes], spec)
            steps = turns.Turns(work.home).heard("stepped", attempt=number)
            results[stage] = {
                name: [each[name] for each in steps] for name in ("seconds", "stall", "slotWait")
            }
            results[stage] |= {
                "report": max(agents[0].waits),
                "bytes": contenders.slot_bytes(agents[0].pid),
                "source": source,
            }
            figures.progress(f"large_slots: {stage.lower()} done")
    return results


def report(results, on_gpu):
    def longest(seconds):
        return figures.show([1000 * max(seconds)], " ms")

    rows = [
        [
            stage,
            figures.show([each["bytes"] / 1e9], " GB"),
            *map(longest, ([each["report"]], each["stall"], each["slotWait"])),
            figures.show(each["seconds"], " s"),
        ]
        for stage, each in results.items()
    ]
    silence = max(max(each["report"], *each["stall"]) for each in results.values())
    held_up = max(max(each["slotWait"]) for each in results.values())
    sources = [each["source"] for each in results.values()]
    found = [
        figures.verdict("Longest wait for a report or a heartbeat, s", silence, 0.2, at_most=True),
        figures.verdict("Longest wait of a step for slots, s", held_up, 0.05, at_most=True),
        figures.check("Both restarts are from memory", sources == [None, "memory", "peer"], str(sources)),
    ]
    header = [
        "",
        "Slots afterwards",
        "Longest wait for a report",
        "For a heartbeat",
        "Of a step for slots",
        "A step",
    ]
    return figures.table(header, rows), found
