"""A Kubernetes cluster with steadytune installed, for the cluster tests and the chaos runner."""

import json
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from tests.e2e.commands import ClusterError, Completed, run, wait_for, within
from tests.e2e.volumes import Volume

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "charts" / "steadytune"
LAB_SCRIPTS = Path(__file__).resolve().parent / "lab"

SYSTEM_NAMESPACE = "steadytune-system"
OPERATOR = "deployment/steadytune-operator"
POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
# Marks what the tests made, and so may remove.
E2E_LABEL = "steadytune.dev/e2e"

NodeAction = Literal["kill", "start", "cut", "heal"]


class Workspace(Volume):
    """A restricted namespace with a ReadWriteMany claim named `data`, and the files of that claim."""

    def __init__(self, cluster: "Cluster", namespace: str) -> None:
        self.namespace = namespace
        self._cluster = cluster
        self.data = self.claim("data")

    def claim(
        self, name: str, access_modes: Sequence[str] = ("ReadWriteMany",), writable: bool = True
    ) -> Volume:
        """Make a bound claim with an empty volume of its own. If not `writable`, only root can write it."""
        return self._cluster.make_volume(self.namespace, name, access_modes, 0o777 if writable else 0o755)

    def _command(self, script: str) -> list[str]:
        return self.data._command(script)


class Cluster(ABC):
    """What the lab and a named cluster have in common."""

    is_lab: bool
    wait_for = staticmethod(wait_for)

    def __init__(self, kubectl: list[str], helm: list[str], operator_image: str, trainer_image: str) -> None:
        self._kubectl = kubectl
        self._helm = helm
        self.operator_image = operator_image
        self.trainer_image = trainer_image

    def kubectl(self, *args: str, stdin: str | None = None, check: bool = True) -> Completed:
        return run(*self._kubectl, *args, stdin=stdin, check=check)

    def helm(self, *args: str, stdin: str | None = None, check: bool = True) -> Completed:
        return run(*self._helm, *args, stdin=stdin, check=check)

    def get(
        self, kind: str, name: str | None = None, namespace: str | None = None, selector: str | None = None
    ) -> Any:
        """With a name, that object, or None if there is none. Without, a list of objects."""
        args = ["get", kind, "--output=json", *within(namespace)]
        if selector:
            args.append(f"--selector={selector}")
        if name is None:
            return json.loads(self.kubectl(*args).stdout)["items"]
        return json.loads(self.kubectl(*args, name, "--ignore-not-found").stdout or "null")

    def apply(self, obj: dict[str, Any], namespace: str | None = None) -> dict[str, Any]:
        """Create or update an object, and return it as stored."""
        result = self.kubectl(
            "apply", "--filename=-", "--output=json", *within(namespace), stdin=json.dumps(obj)
        )
        return json.loads(result.stdout)

    def operator_metrics(self) -> str:
        # Not through the Service, which has no endpoint for a while after the operator's node was cut off.
        (pod,) = self.get("pods", namespace=SYSTEM_NAMESPACE)
        path = f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
        return self.kubectl("get", "--raw", path).stdout

    def restart_operator(self) -> None:
        """Replace the operator's pod, and wait until the new one is healthy."""
        self.kubectl("rollout", "restart", OPERATOR, *within(SYSTEM_NAMESPACE))
        self._wait_for_operator()

    def diagnostics(self, namespace: str) -> str:
        """The jobs, pods, events and logs of a namespace, and the operator's log."""
        commands = [
            ["get", "nodes"],
            ["get", "pods", "--output=wide", *within(namespace)],
            ["get", "events", "--sort-by=.metadata.creationTimestamp", *within(namespace)],
            ["get", "finetunejobs", "--output=yaml", *within(namespace)],
        ]
        for home in dict.fromkeys([namespace, SYSTEM_NAMESPACE]):
            for pod in self.kubectl(
                "get", "pods", "--output=name", *within(home), check=False
            ).stdout.split():
                commands.append(["logs", pod, "--all-containers", "--tail=150", *within(home)])
        report = []
        for command in commands:
            # A pod on a lost node never answers.
            result = self.kubectl(*command, "--request-timeout=10s", check=False)
            report.append(f"$ kubectl {shlex.join(command)}\n{result.stdout}{result.stderr}")
        return "\n".join(report)

    @contextmanager
    def workspace(self) -> Iterator[Workspace]:
        namespace = f"e2e-{secrets.token_hex(4)}"
        try:
            self._make_namespace(namespace)
            yield Workspace(self, namespace)
        finally:
            self.kubectl("delete", "namespace", namespace, "--wait=false", "--ignore-not-found")

    def install(self, *helm_options: str, chart: Path = CHART) -> None:
        """Install or upgrade the chart, and wait until a new operator pod is healthy."""
        existing = self.get("namespace", SYSTEM_NAMESPACE)
        if existing and E2E_LABEL not in existing["metadata"].get("labels", {}):
            raise ClusterError(
                f"this cluster has a namespace {SYSTEM_NAMESPACE} that the tests did not make. "
                "They would replace the operator in it, so name another cluster."
            )
        self._make_namespace(SYSTEM_NAMESPACE)
        values = [
            f"operator.image={self.operator_image}",
            f"trainer.image={self.trainer_image}",
            # Changes the pod even when the images are the same, so that no run inherits an operator.
            f"operator.podAnnotations.e2e-run={secrets.token_hex(4)}",
        ]
        options = [*(f"--set-string={value}" for value in values), *helm_options]
        self.helm("upgrade", "--install", "steadytune", str(chart), *within(SYSTEM_NAMESPACE), *options)
        self._wait_for_operator()

    def _wait_for_operator(self) -> None:
        def is_healthy() -> bool:
            status = ("rollout", "status", OPERATOR, "--watch=false", *within(SYSTEM_NAMESPACE))
            if "successfully rolled out" in self.kubectl(*status).stdout:
                return True
            for pod in self.get("pods", namespace=SYSTEM_NAMESPACE):
                is_current = "deletionTimestamp" not in pod["metadata"] and self._is_newest_operator(pod)
                if is_current and any(c["restartCount"] for c in pod["status"].get("containerStatuses", [])):
                    raise ClusterError("it crashed")
            return False

        try:
            wait_for(is_healthy, "the operator", timeout=300)
        except (ClusterError, TimeoutError) as error:
            details = self.diagnostics(SYSTEM_NAMESPACE)
            raise ClusterError(f"the operator did not start: {error}\n\n{details}") from None

    def _is_newest_operator(self, pod: dict[str, Any]) -> bool:
        template = self.get("deployment", "steadytune-operator", SYSTEM_NAMESPACE)["spec"]["template"]
        return template["metadata"]["annotations"].items() <= pod["metadata"].get("annotations", {}).items()

    def _make_namespace(self, name: str) -> None:
        labels = {E2E_LABEL: "true", POD_SECURITY_LABEL: "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_for(lambda: self.get("serviceaccount", "default", name), f"namespace {name} to admit pods")

    @abstractmethod
    def make_volume(self, namespace: str, claim: str, access_modes: Sequence[str], mode: int) -> Volume:
        """Make a bound claim whose root folder has the permissions `mode`."""

    @contextmanager
    def operator_down(self) -> Iterator[None]:
        where = f"--namespace={SYSTEM_NAMESPACE}"
        self.kubectl("scale", OPERATOR, "--replicas=0", where)
        try:
            wait_for(lambda: not self.get("pods", namespace=SYSTEM_NAMESPACE), "the operator to be gone")
            yield
        finally:
            self.kubectl("scale", OPERATOR, "--replicas=1", where)
            self.kubectl("rollout", "status", OPERATOR, where)

    @abstractmethod
    def node(self, action: NodeAction, name: str) -> None:
        """Kill, start, cut off or heal a node of the lab. `start` and `heal` wait until it is Ready."""
