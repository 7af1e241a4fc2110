"""A cluster of the user's own."""

import json
from collections.abc import Sequence
from typing import Any

from tests.e2e.cluster import E2E_LABEL, POD_SECURITY_LABEL, SYSTEM_NAMESPACE, Cluster, NodeAction
from tests.e2e.commands import ClusterError, wait_for, within
from tests.e2e.volumes import PodVolume, Volume, claim_object


class NamedCluster(Cluster):
    """A cluster from the user's kubeconfig."""

    is_lab = False

    def __init__(
        self, context: str, operator_image: str, trainer_image: str, storage_class: str | None
    ) -> None:
        kubectl, helm = ["kubectl", f"--context={context}"], ["helm", f"--kube-context={context}"]
        super().__init__(kubectl, helm, operator_image, trainer_image)
        self._storage = {"storageClassName": storage_class} if storage_class else {}

    def node(self, action: NodeAction, name: str) -> None:
        raise ClusterError(f"cannot {action} {name}: only the lab's nodes are under the tests' control")

    def uninstall(self) -> None:
        """Remove what `install` made, apart from the CRD."""
        if self.get("namespaces", selector=f"{E2E_LABEL},kubernetes.io/metadata.name={SYSTEM_NAMESPACE}"):
            self.helm("uninstall", "steadytune", "--ignore-not-found", *within(SYSTEM_NAMESPACE))
            self.kubectl("delete", "namespace", SYSTEM_NAMESPACE, "--timeout=5m")

    def make_volume(self, namespace: str, claim: str, access_modes: Sequence[str], mode: int) -> Volume:
        self.apply(claim_object(claim, access_modes, **self._storage), namespace)
        self._set_mode(namespace, claim, mode)
        return PodVolume(lambda: self._exec_on_volume(namespace, claim))

    def _set_mode(self, namespace: str, claim: str, mode: int) -> None:
        """A new volume belongs to root, so the namespace admits one pod that is root before it is used."""
        # An NFS server may refuse even root's chmod, and commonly hands out folders that need none.
        script = f'[ "$(stat -c %a .)" = {mode:o} ] || chmod {mode:o} .'
        pod = self._volume_pod(f"chmod-{claim}", claim, script)
        pod["spec"]["securityContext"] = {"runAsUser": 0}
        del pod["spec"]["containers"][0]["securityContext"]

        def is_admitted(*options: str) -> bool:
            create = ("create", "--filename=-", *options, *within(namespace))
            result = self.kubectl(*create, stdin=json.dumps(pod), check=False)
            if result.returncode and "violates PodSecurity" not in result.stderr:
                raise ClusterError(result.stderr)
            return not result.returncode

        label = ("label", "--overwrite", "namespace", namespace)
        self.kubectl(*label, f"{POD_SECURITY_LABEL}=baseline")
        try:
            # Admission learns of the label a moment later.
            wait_for(is_admitted, f"namespace {namespace} to admit a pod that is root")
            self._wait_for_pod(namespace, f"chmod-{claim}", "Succeeded")
            self.kubectl("delete", "pod", f"chmod-{claim}", *within(namespace))
        finally:
            self.kubectl(*label, f"{POD_SECURITY_LABEL}=restricted")
        wait_for(lambda: not is_admitted("--dry-run=server"), f"namespace {namespace} to be restricted")

    def _exec_on_volume(self, namespace: str, claim: str) -> list[str]:
        """The pod is made on demand, because a test may have deleted it or drained its node."""
        name = f"files-{claim}"
        if not self.get("pod", name, namespace):
            self.apply(self._volume_pod(name, claim, "trap exit TERM; sleep infinity & wait"), namespace)
            self._wait_for_pod(namespace, name, "Running")
        return [*self._kubectl, "exec", "--stdin", name, *within(namespace), "--"]

    def _wait_for_pod(self, namespace: str, name: str, phase: str) -> None:
        def has_phase() -> bool:
            current = self.get("pod", name, namespace)["status"]["phase"]
            if current == "Failed":
                raise ClusterError("it failed")
            return current == phase

        try:
            wait_for(has_phase, f"phase {phase}", timeout=300)
        except (ClusterError, TimeoutError) as error:
            raise ClusterError(f"pod {name}: {error}\n\n{self.diagnostics(namespace)}") from None

    def _volume_pod(self, name: str, claim: str, script: str) -> dict[str, Any]:
        container = {
            "name": "files",
            "image": self.trainer_image,
            "command": ["sh", "-c", script],
            "workingDir": "/volume",
            "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
            "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim}}],
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
