"""Who can reach a job and the operator, under a real enforcer of NetworkPolicies."""

import json
import os
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.e2e.cluster import LAB_SCRIPTS, SYSTEM_NAMESPACE
from tests.e2e.commands import run, wait_for

VARIABLE = "STEADYTUNE_E2E_KUBE_ROUTER"
SIDECAR_PORT = 6006
ON_NODE = ("bash", "-c", '. "$0" && on_node "$@"', str(LAB_SCRIPTS / "env.sh"))
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
LISTENING = "import psutil; print(*{c.laddr.port for c in psutil.net_connections() if c.status == 'LISTEN'})"
PROBE = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
def is_open(port):
    with socket.socket() as connection:
        connection.settimeout(2)
        return connection.connect_ex((sys.argv[1], port)) == 0
ports = sorted(map(int, sys.argv[2:]))
print(json.dumps([port for port, found in zip(ports, ThreadPoolExecutor(16).map(is_open, ports)) if found]))
"""

pytestmark = pytest.mark.skipif(VARIABLE not in os.environ, reason="needs kube-router; see lab/README.md")


@pytest.fixture
def enforce(cluster):
    def stop(node, process):
        for each in psutil.Process(process.pid).children(recursive=True):
            each.kill()
        process.wait()
        ours = "KUBE-ROUTER\\|KUBE-POD-FW\\|KUBE-NWPLCY\\|kube-router"
        run(*ON_NODE, node, "sh", "-c", f"iptables-save | grep -v '{ours}' | iptables-restore")

    def start():
        for node in cluster.nodes:
            options = ["--run-router=false", "--run-service-proxy=false", f"--hostname-override={node}"]
            options += [f"--kubeconfig={cluster.home}/run/admin.conf", "--enable-cni=false"]
            stack.callback(stop, node, subprocess.Popen([*ON_NODE, node, os.environ[VARIABLE], *options]))

    with ExitStack() as stack:
        yield start


def prober(cluster, namespace):
    """Starts a pod there. Returns a function that tells which ports of another pod it can connect to."""
    container = {"name": "probe", "image": cluster.trainer_image, "command": ["sleep", "infinity"]}
    spec = {
        "containers": [container | {"securityContext": RESTRICTED}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 0,
    }
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}, namespace)
    cluster.kubectl("wait", f"--namespace={namespace}", "--for=condition=Ready", "pod/probe")
    return lambda target, ports: open_ports(cluster, namespace, "probe", target, ports)


def open_ports(cluster, namespace, pod, target, ports):
    command = "python", "-c", PROBE, target["status"]["podIP"], *map(str, ports)
    return json.loads(cluster.kubectl("exec", f"--namespace={namespace}", pod, "--", *command).stdout)


@pytest.fixture
def monitoring(cluster):
    cluster._make_namespace("monitoring")
    yield prober(cluster, "monitoring")
    cluster.kubectl("delete", "namespace", "monitoring")


def test_only_a_jobs_own_pods_reach_it_and_only_monitoring_the_metrics(
    cluster, new_job, enforce, monitoring, undisturbed
):
    command = ["sh", "-c", f"trap exit TERM; python -m http.server {SIDECAR_PORT} & wait"]
    sidecar = {"name": "board", "image": cluster.trainer_image, "command": command, "restartPolicy": "Always"}
    sidecar |= {"ports": [{"containerPort": SIDECAR_PORT}], "securityContext": RESTRICTED}
    job, other = new_job(podTemplate={"spec": {"initContainers": [sidecar]}}), new_job("other", nodes=1)
    gate = job.add_fault("gate", 0, step=6, always=True)
    job.apply().reach(gate)
    other.apply().phase("Running")
    leader, namespace = job.members()[0], job.workspace.namespace
    (operator,) = cluster.get("pods", namespace=SYSTEM_NAMESPACE)
    listening = job.kubectl("exec", leader["metadata"]["name"], "--", "python", "-c", LISTENING).stdout
    ports = sorted(map(int, listening.split()))

    with cluster.workspace() as elsewhere:
        stranger = prober(cluster, elsewhere.namespace)
        assert (stranger(leader, ports), stranger(operator, [8080])) == (ports, [8080]), (
            "nothing enforces yet"
        )
        assert {SIDECAR_PORT, 8700, 8701} < set(ports)
        enforce()
        wait_for(lambda: stranger(leader, ports) == [SIDECAR_PORT], "all but the sidecar's port to close")
        wait_for(lambda: stranger(operator, [8080, 8081]) == [], "the operator's ports to close")

    assert open_ports(cluster, namespace, other.status()["pods"][0], leader, ports) == [SIDECAR_PORT]
    assert open_ports(cluster, namespace, job.status()["pods"][1], leader, ports) == ports
    assert (monitoring(operator, [8080, 8081]), monitoring(leader, ports)) == ([8080], [SIDECAR_PORT])

    other.kubectl("delete", "finetunejob/other", "--cascade=foreground")
    job.workspace.shell(f"rm {gate.replace('.fired', '.json')}")
    job.kubectl("delete", "pod", leader["metadata"]["name"])
    assert job.phase("Succeeded")["restarts"] == 1
    job.fetch().assert_same_result(undisturbed)
