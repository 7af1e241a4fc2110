"""Faults for a FineTuneJob on the lab cluster."""

import itertools
import shutil
import time
from contextlib import contextmanager
from functools import reduce

import psutil

from tests.chaos.campaign import ENDLESS, build_inputs
from tests.chaos.target import Expected, Target
from tests.e2e.cluster import SYSTEM_NAMESPACE
from tests.e2e.jobs import OFF_THE_OPERATORS_NODE, Job
from tests.runs import INJECTED, Faults, Folder, merged, wait_for

# For replicas to be sent, and for an operator's outage to outlast nodeLostTimeout.
REST_SECONDS = 3
OUTAGE_SECONDS = 12


def _is_in(pod, process):
    return (process.info["environ"] or {}).get("POD_ID") == pod["metadata"]["name"]


class ClusterTarget(Target):
    def __init__(self, job, keep_in):
        self.job, self.cluster, self._keep_in = job, job.cluster, keep_in
        volume = job.workspace.data.folder
        self.folder, self.faults = Folder(volume / job.folder), Faults(volume / "faults")
        self.faults.path.chmod(0o777)
        self.ranks, self._repairs = job.spec["nodes"], []

    @staticmethod
    def factory(cluster, home):
        assert cluster.is_lab, "only the lab's nodes can be killed and cut off"
        inputs, numbers = build_inputs(home / "inputs"), itertools.count()
        shutil.copytree(INJECTED, inputs / "injected")

        @contextmanager
        def open_target(*parts):
            with cluster.workspace() as workspace:
                workspace.put(inputs, ".")
                job = Job(cluster, workspace, podTemplate={"spec": {"affinity": OFF_THE_OPERATORS_NODE}})
                job.spec = reduce(merged, [ENDLESS, *parts], job.spec)
                try:
                    yield ClusterTarget(job, home / str(next(numbers)))
                except AssertionError:
                    print(cluster.diagnostics(workspace.namespace))
                    raise

        return open_target

    def until(self, condition, what):
        return wait_for(condition, what, pause=0.1)

    def start(self):
        self.job.apply()

    def run_whole(self, steps):
        self.job.apply(suspend=False, training={"maxSteps": steps}).phase("Succeeded")

    def finish_at(self, choose_step):
        self.job.apply(suspend=True).phase("Suspended")
        self.run_whole(choose_step(self.step))

    def keep(self):
        return Folder(shutil.copytree(self.folder.path, self._keep_in))

    def rest(self):
        time.sleep(REST_SECONDS)

    def mend(self):
        while self._repairs:
            self._repairs.pop()()
        self.job.phase("Running")

    def signal_worker(self, rank, name):
        self.job.signal_worker(rank, name)
        self.mark()

    def _any_pod(self, rng):
        pod = rng.choice(self.job.members())
        self.mark()
        return pod["metadata"]["name"], pod["spec"]["nodeName"]

    def pods(self):
        return self.job.status()["pods"]

    def said(self):
        return str(self.job.status()["conditions"])

    def run_python(self, rank, *arguments):
        self.job.kubectl("exec", self.job.status()["pods"][rank], "--", "python", "-c", *arguments)

    @contextmanager
    def paused(self):
        self.job.apply(suspend=True).phase("Suspended")
        yield
        self.job.apply(suspend=False)

    def _lose_nodes(self, ranks, harm, repair):
        members = self.job.members()
        nodes = {members[rank]["spec"]["nodeName"] for rank in ranks}
        self.mark()
        for node in nodes:
            self.cluster.node(harm, node)
            self._repairs.append(lambda node=node: self.cluster.node(repair, node))
        expected = self.lost_node(node=min(nodes))
        lost = {rank for rank, pod in enumerate(members) if pod["spec"]["nodeName"] in nodes}
        if len(lost) == self.ranks:
            expected.source, expected.failures = "volume", range(1, self.ranks + 1)
        while len(nodes) > 1 and self._repairs:  # The lab has no others for the new pods.
            self._repairs.pop()()
        return expected

    def kill_node(self, *ranks):
        return self._lose_nodes(ranks, "kill", "start")

    def fault_partitioned_node(self, rng):
        """It comes back after the restart, with its old snapshots."""
        return self._lose_nodes([rng.randrange(self.ranks)], "cut", "heal")

    def fault_deleted_pod(self, rng):
        self.job.kubectl("delete", "pod", self._any_pod(rng)[0], "--wait=false")
        return self.drained_node()

    def fault_deleted_pod_while_the_operator_is_down(self, rng):
        with self.cluster.operator_down():
            self.job.kubectl("delete", "pod", self._any_pod(rng)[0])
        return self.drained_node()

    def fault_killed_worker_while_the_operator_is_down(self, rng):
        with self.cluster.operator_down():
            return self.fault_killed_worker(rng)

    def fault_drained_node(self, rng):
        _, node = self._any_pod(rng)
        all_leave = {pod["spec"]["nodeName"] for pod in self.job.members()} == {node}
        self.cluster.kubectl("drain", node, "--pod-selector=steadytune.dev/job", "--delete-emptydir-data")
        self._repairs.append(lambda: self.cluster.kubectl("uncordon", node))
        return Expected(source="volume", most_lost=0) if all_leave else self.drained_node()

    def fault_suspend(self, rng):
        with self.paused():
            return Expected(source="volume", most_lost=0)

    def _await_the_warning(self):
        self.job.until(lambda status: "The stop waits for the volume" in status["message"], "it warned")
        self.await_failed_saves(1)

    def fault_suspend_on_a_failing_volume(self, rng):
        with self.failing_volume(rng):
            self.job.apply(suspend=True)
            self._await_the_warning()
        self.job.phase("Suspended")
        self.job.apply(suspend=False)
        return Expected(source="volume", most_lost=0)

    def fault_edit_on_a_failing_volume(self, rng):
        with self.failing_volume(rng):
            self.job.apply(podTemplate={"metadata": {"labels": {"edit": str(rng.getrandbits(32))}}})
            self._await_the_warning()
        return Expected(source="volume", most_lost=0)

    def fault_deadline_on_a_failing_volume(self, rng):
        with self.failing_volume(rng):
            self.job.apply(activeDeadlineSeconds=1)
            self._await_the_warning()
        self.job.phase("Failed")
        self.job.apply(activeDeadlineSeconds=None)
        self.until(lambda: self.job.status()["phase"] != "Failed", "the job went on")
        return Expected(source="volume", most_lost=0)

    def _delete_job(self):
        self.job.kubectl("delete", "finetunejob", self.job.name)

    def fault_deletion_on_a_failing_volume(self, rng):
        with self.failing_volume(rng):
            self._delete_job()
            self.await_failed_saves(3)
        self.job.apply()
        return Expected(source="volume", most_lost=0)

    def fault_deletion_while_a_node_is_silent(self, rng):
        gate = self.hold(steps_ahead=3)
        self.rest()
        step, rank = self.step, rng.randrange(self.ranks)
        if self._lose_nodes([rank], *rng.choice([("cut", "heal"), ("kill", "start")])).source == "peer":
            self._delete_job()
            gate.unlink()
            self.until(lambda: not self.job.pods(), "all pods were gone")
            self.job.apply()
            return Expected(source="volume", least_step=step - 1)
        gate.unlink()
        return Expected({"kind": "NodeLost"}, source="volume", failures=range(1, self.ranks + 1))

    def fault_paused_operator(self, rng):
        (pod,) = self.cluster.get("pods", None, SYSTEM_NAMESPACE)
        operator = next(each for each in psutil.process_iter(["environ"]) if _is_in(pod, each))
        operator.suspend()
        time.sleep(OUTAGE_SECONDS)
        operator.resume()
        step = self.step
        self.job.until(lambda status: status["step"] > step, "the operator was back")
        return Expected(restarts=0)

    def fault_resize(self, rng):
        self.ranks = rng.choice([each for each in (1, 2, 3) if each != self.ranks])
        self.job.apply(nodes=self.ranks)
        return Expected(source=None, most_lost=0)

    def fault_operator_killed_during_a_restart(self, rng):
        expected = self.fault_killed_worker(rng)
        time.sleep(rng.uniform(0, 0.2))
        options = ("--all", "--force", "--grace-period=0", f"--namespace={SYSTEM_NAMESPACE}")
        self.cluster.kubectl("delete", "pods", *options)
        return expected

    def fault_operator_cut_off(self, rng):
        gate = self.hold()
        self.cluster.node("cut", self.cluster.operator_node)
        time.sleep(OUTAGE_SECONDS)
        self.cluster.node("heal", self.cluster.operator_node)
        gate.unlink()
        step = self.step
        self.job.until(lambda status: status["step"] > step, "the operator was back")
        return Expected(restarts=0)
