"""A simulation: a seeded month of spot losses for 64 nodes, steered by the real `decide`.

Only the policy is real. The losses and all costs are the assumptions below, and no step is computed.
"""

import argparse
import bisect
import itertools
import math
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from benchmarks.harness import figures
from steadytune.protocol import Action, FolderReport, Outcome, Progress, Report
from steadytune.recovery import Job, Pod, PodState, decide, places
from steadytune.spec.jobfile import parse_spec
from steadytune.status.job import JobStatus, Phase, TimeSplit
from steadytune.units import seconds

DAY = 86400
NODES = 64
MEAN_LIFE_SECONDS, WARNED_SHARE = 7 * DAY, 0.8
# Until the cluster has another node. The waits are log-normal, and one in ten is over two hours.
MEDIAN_WAIT_SECONDS, WAIT_SIGMA = 1200, 1.4
POD_START_SECONDS, RESTART_SECONDS = 120, 30
# A node that goes without warning costs this much training.
LOST_SECONDS = 30
VARIANTS = [{}, {"spareNodes": 1}, {"spareNodes": 2}, {"minNodes": 56}, {"spareNodes": 1, "minNodes": 56}]


def outages(seed, length):
    """Of one of the cluster's places for a node: when it goes, when it is back, and whether it warns."""
    rng, time, found = random.Random(seed), 0, []
    while (time := time + math.ceil(rng.expovariate(1 / MEAN_LIFE_SECONDS))) < length:
        back = time + math.ceil(rng.lognormvariate(math.log(MEDIAN_WAIT_SECONDS), WAIT_SIGMA))
        found.append((time, time := back, rng.random() < WARNED_SHARE))
    return found


@dataclass
class SpotPod:
    place: int | None = None
    ready_at: float = math.inf
    lost_at: float | None = None
    warned: bool = False
    report: Report = field(default_factory=lambda: Report(store_port=1, folder=FolderReport(), warm=True))


class Month:
    def __init__(self, changes, seed, length):
        spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "nodes": NODES} | changes)
        self.job, self.status, self.pods = Job("uid", "job", spec), JobStatus(), {}
        self.outages = [outages(f"{seed}/{place}", length) for place in range(spec.most_pods)]
        self.events = sorted(time for place in self.outages for each in place for time in each[:2])
        self.now, self.length, self.training_from = 0, length, math.inf
        self.useful = self.held = self.losses = 0
        """The first two are in node-seconds."""

    def run(self):
        while self.now < self.length:
            self._move_nodes()
            pods = [self._seen(name, pod) for name, pod in self.pods.items()]
            decision = decide(self.job, self.status, pods, _date(self.now))
            self.status = decision.status
            self._carry_out(decision)
            busy = decision.orders or decision.create or decision.delete
            self._advance(self.now + 1 if busy else self._next_moment())
        return self

    def _move_nodes(self):
        free = set(range(len(self.outages))) - {pod.place for pod in self.pods.values()}
        free = [place for place in free if not self._outage(place)]
        for name, pod in self.pods.items():
            if pod.place is None and free:
                pod.place, pod.ready_at = free.pop(), self.now + POD_START_SECONDS
            elif pod.place is not None and pod.lost_at is None and (outage := self._outage(pod.place)):
                pod.lost_at, pod.warned = self.now, outage[2]
                self.losses += 1
                if name in self.status.pods and self.training_from < math.inf:
                    if pod.warned:
                        self._stop()
                    else:
                        self.useful -= len(self.status.pods) * LOST_SECONDS
                        self.training_from = math.inf

    def _outage(self, place):
        return next((each for each in self.outages[place] if each[0] <= self.now < each[1]), None)

    def _stop(self):
        self.training_from = math.inf
        for name in self.status.pods:
            self.pods[name].report.outcome = Outcome.STOPPED

    def _seen(self, name, pod):
        facts = {"name": name, "pod_hash": self.job.pod_hash, "node": None if pod.place is None else name}
        if pod.lost_at is None and self.now < pod.ready_at:
            return Pod(state=PodState.PENDING, **facts)
        if self.status.pods[:1] == [name] and self.now >= self.training_from and pod.report.running:
            step = int(self.now - self.training_from)
            time = TimeSplit(training_seconds=step)
            pod.report.progress = Progress(first_step=0, step=step, total_steps=2 * self.length, time=time)
        state = PodState.EXITED if pod.warned else PodState.RUNNING
        silent = _date(pod.lost_at) if pod.lost_at is not None and not pod.warned else None
        return Pod(
            state=state, address=name, report=pod.report, silent_since=silent, ready=not silent, **facts
        )

    def _carry_out(self, decision):
        for name, order in decision.orders.items():
            report = self.pods[name].report
            report.attempt, report.action = order.attempt, order.action
            report.running = order.action in (Action.RUN, Action.STOP)
            if order.action is Action.RUN:
                report.outcome, report.progress = None, None
                self.training_from = self.now + RESTART_SECONDS
            elif order.action is Action.STOP:
                self._stop()
        for name in decision.delete:
            del self.pods[name]
        self.pods |= {name: SpotPod() for name in decision.create}

    def _next_moment(self):
        """At which the policy may decide otherwise."""
        status, recovery = self.status, self.job.spec.recovery
        shrink, timeout = seconds(recovery.shrink_after), seconds(recovery.node_lost_timeout)
        timers = [
            (status.short_since, shrink),
            (status.grown_at, places.GROWTH_COOL_DOWN * shrink),
            (status.spare_lost_at, places.SPARE_PAUSE_SECONDS),
        ]
        moments = [
            *self.events[bisect.bisect_right(self.events, self.now) :][:1],
            *(self.training_from + after for after in (0, 1)),
            *(pod.ready_at if pod.lost_at is None else pod.lost_at + timeout for pod in self.pods.values()),
            *(since.timestamp() + wait for since, wait in timers if since),
        ]
        return min([self.length, *(each for each in moments if each > self.now)])

    def _advance(self, until):
        assert self.status.phase is not Phase.FAILED, self.status.message
        self.useful += len(self.status.pods) * max(0, until - max(self.now, self.training_from))
        held = sum(pod.place is not None and pod.lost_at is None for pod in self.pods.values())
        self.held, self.now = self.held + held * (until - self.now), until


def _date(time):
    return datetime.fromtimestamp(0, UTC) + timedelta(seconds=time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--days", type=int, default=30)
    options, rows = parser.parse_args(), []
    for changes in VARIANTS:
        month = Month(changes, options.seed, options.days * DAY).run()
        settings = ", ".join(itertools.starmap("`{}: {}`".format, changes.items())) or "Neither field"
        shares = (f"{month.useful / whole:.1%}" for whole in (month.held, NODES * month.length))
        rows.append([settings, month.losses, month.status.restarts, *shares])
    heads = [
        "Simulated",
        "Nodes lost",
        "Restarts",
        "Useful, of the GPU time held",
        f"Work, of {NODES} steady nodes",
    ]
    print(figures.table(heads, rows))


if __name__ == "__main__":
    main()
