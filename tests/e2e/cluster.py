"""A Kubernetes cluster with steadytune installed, for the cluster tests and the chaos runner.

It is the cluster that STEADYTUNE_E2E_CONTEXT names, or else the lab, which the scripts in `lab/` start on
this machine. The current kubectl context is never used. `lab/README.md` lists the settings.
"""

import fcntl
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, TypeVar

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "charts" / "steadytune"
LAB_SCRIPTS = Path(__file__).resolve().parent / "lab"

SYSTEM_NAMESPACE = "steadytune-system"
OPERATOR = "deployment/steadytune-operator"
POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
# Marks what the tests made, and so may remove.
E2E_LABEL = "steadytune.dev/e2e"

T = TypeVar("T")
Completed = subprocess.CompletedProcess[str]
NodeAction = Literal["kill", "start", "cut", "heal"]


class ClusterError(Exception):
    """A command failed, or the cluster cannot do what was asked."""


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Poll `condition` for up to `timeout` seconds and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.5)
    return value


def _run(
    *command: str | Path,
    stdin: str | IO[bytes] | None = None,
    stdout: int | IO[bytes] = subprocess.PIPE,
    check: bool = True,
) -> Completed:
    source: dict[str, Any] = (
        {"input": stdin} if isinstance(stdin, str) else {"stdin": stdin or subprocess.DEVNULL}
    )
    words = [str(word) for word in command]
    result = subprocess.run(
        words, stdout=stdout, stderr=subprocess.PIPE, text=True, errors="replace", **source
    )
    if check and result.returncode:
        output = f"{result.stdout or ''}{result.stderr}".strip()
        raise ClusterError(f"{shlex.join(words)} exited with {result.returncode}:\n{output[-8000:]}")
    return result


def _announce(step: str) -> None:
    print(f"cluster: {step}", file=sys.stderr, flush=True)


def _open_to_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode |= 0o666
    return member


class Volume(ABC):
    """The files of one claim. Paths start at its root, and what is made here is writable by any UID."""

    @abstractmethod
    def _command(self, script: str) -> list[str]:
        """A command that runs `script` with `sh` in the volume's root."""

    def shell(self, script: str) -> str:
        """Run a POSIX shell script, which must succeed, and return its output."""
        return _run(*self._command(f"set -e; umask 0\n{script}")).stdout

    def read(self, volume_path: str) -> str:
        """The text of a file. Raises ClusterError if there is none."""
        return self.shell(f"cat -- {shlex.quote(volume_path)}")

    def put(self, local_path: str | Path, volume_path: str) -> None:
        """Copy a file, or the files under a folder, so that `volume_path` is the copy."""
        source = Path(local_path)
        # Folders are left for tar to make: it would try to chmod one that it is given, whoever owns it.
        files = [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
        with tempfile.TemporaryFile() as archive:
            # Links are followed: a model in the Hugging Face cache consists of them.
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
                for file in files:
                    name = PurePosixPath(volume_path, file.relative_to(source))
                    tar.add(file, str(name), filter=_open_to_all)
            archive.seek(0)
            _run(*self._command("umask 0; tar -x --touch --no-same-owner"), stdin=archive)

    def fetch(self, volume_path: str, local_path: str | Path) -> None:
        """Copy a file or folder, so that `local_path` is the copy."""
        source, target = PurePosixPath(volume_path), Path(local_path)
        name = source.name or "."
        with tempfile.TemporaryFile() as archive, tempfile.TemporaryDirectory() as unpacked:
            # Status 1 means that a file changed while it was read, as a running job's logs do.
            script = f"{shlex.join(['tar', '-c', '-C', str(source.parent), '--', name])} || [ $? = 1 ]"
            _run(*self._command(script), stdout=archive)
            archive.seek(0)
            _run("tar", "-x", "--no-same-owner", "-C", unpacked, stdin=archive)
            copy = Path(unpacked, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if copy.is_dir():
                shutil.copytree(copy, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy(copy, target)


class HostVolume(Volume):
    """A volume of the lab, which is a folder of this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _command(self, script: str) -> list[str]:
        return ["env", "--chdir", str(self.folder), "sh", "-c", script]


class PodVolume(Volume):
    """A volume that only pods can reach."""

    def __init__(self, exec_command: Callable[[], list[str]]) -> None:
        self._exec_command = exec_command

    def _command(self, script: str) -> list[str]:
        return [*self._exec_command(), "sh", "-c", script]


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
        return _run(*self._kubectl, *args, stdin=stdin, check=check)

    def helm(self, *args: str, stdin: str | None = None, check: bool = True) -> Completed:
        return _run(*self._helm, *args, stdin=stdin, check=check)

    def get(
        self, kind: str, name: str | None = None, namespace: str | None = None, selector: str | None = None
    ) -> Any:
        """With a name, that object, or None if there is none. Without, a list of objects."""
        args = ["get", kind, "--output=json", *_in(namespace)]
        if selector:
            args.append(f"--selector={selector}")
        if name is None:
            return json.loads(self.kubectl(*args).stdout)["items"]
        return json.loads(self.kubectl(*args, name, "--ignore-not-found").stdout or "null")

    def apply(self, obj: dict[str, Any], namespace: str | None = None) -> dict[str, Any]:
        """Create or update an object, and return it as stored."""
        result = self.kubectl(
            "apply", "--filename=-", "--output=json", *_in(namespace), stdin=json.dumps(obj)
        )
        return json.loads(result.stdout)

    def operator_metrics(self) -> str:
        # Not through the Service, which has no endpoint for a while after the operator's node was cut off.
        (pod,) = self.get("pods", namespace=SYSTEM_NAMESPACE)
        path = f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
        return self.kubectl("get", "--raw", path).stdout

    def restart_operator(self) -> None:
        """Replace the operator's pod, and wait until the new one is healthy."""
        self.kubectl("rollout", "restart", OPERATOR, *_in(SYSTEM_NAMESPACE))
        self._wait_for_operator()

    def diagnostics(self, namespace: str) -> str:
        """The jobs, pods, events and logs of a namespace, and the operator's log."""
        commands = [
            ["get", "nodes"],
            ["get", "pods", "--output=wide", *_in(namespace)],
            ["get", "events", "--sort-by=.metadata.creationTimestamp", *_in(namespace)],
            ["get", "finetunejobs", "--output=yaml", *_in(namespace)],
        ]
        for home in dict.fromkeys([namespace, SYSTEM_NAMESPACE]):
            for pod in self.kubectl("get", "pods", "--output=name", *_in(home), check=False).stdout.split():
                commands.append(["logs", pod, "--all-containers", "--tail=150", *_in(home)])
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

    def install(self, *helm_options: str) -> None:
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
        self.helm("upgrade", "--install", "steadytune", str(CHART), *_in(SYSTEM_NAMESPACE), *options)
        self._wait_for_operator()

    def _wait_for_operator(self) -> None:
        def is_healthy() -> bool:
            status = ("rollout", "status", OPERATOR, "--watch=false", *_in(SYSTEM_NAMESPACE))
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

    @abstractmethod
    def node(self, action: NodeAction, name: str) -> None:
        """Kill, start, cut off or heal a node of the lab. `start` and `heal` wait until it is Ready."""


class Lab(Cluster):
    """Three nodes on this machine."""

    is_lab = True
    nodes = ("node1", "node2", "node3")
    # Pinned, so that a test decides whether losing a node also takes the operator.
    operator_node = "node1"

    def __init__(self, home: Path, operator_image: str, trainer_image: str) -> None:
        def client(name: str) -> list[str]:
            return ["bash", "-c", f'. "$0" && {name} "$@"', str(LAB_SCRIPTS / "env.sh")]

        super().__init__(client("kubectl"), client("helm"), operator_image, trainer_image)
        self._volumes = home / "run" / "volumes"
        self._disturbed: set[str] = set()

    def node(self, action: NodeAction, name: str) -> None:
        _run(LAB_SCRIPTS / "node.sh", action, name)
        self._disturbed.add(name)

    @contextmanager
    def workspace(self) -> Iterator[Workspace]:
        """Also brings back the nodes afterwards, so that one failed test does not fail the next."""
        try:
            with super().workspace() as workspace:
                yield workspace
        finally:
            self._restore_nodes()

    def _restore_nodes(self) -> None:
        self.kubectl("uncordon", *self.nodes)
        disturbed, self._disturbed = self._disturbed, set()
        for name in sorted(disturbed):
            _run(LAB_SCRIPTS / "node.sh", "start", name)
        if self.operator_node in disturbed:
            self.restart_operator()

    def make_volume(self, namespace: str, claim: str, access_modes: Sequence[str], mode: int) -> Volume:
        folder = self._volumes / namespace / claim
        folder.mkdir(parents=True)
        folder.chmod(mode)
        name = f"{namespace}-{claim}"
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": list(access_modes),
            "hostPath": {"path": str(folder), "type": "Directory"},
            "claimRef": {"namespace": namespace, "name": claim},
        }
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
        self.apply(_claim(claim, access_modes, storageClassName="", volumeName=name), namespace)
        wait_for(lambda: self.get("pvc", claim, namespace)["status"]["phase"] == "Bound", f"claim {claim}")
        return HostVolume(folder)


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
            self.helm("uninstall", "steadytune", "--ignore-not-found", *_in(SYSTEM_NAMESPACE))
            self.kubectl("delete", "namespace", SYSTEM_NAMESPACE, "--timeout=5m")

    def make_volume(self, namespace: str, claim: str, access_modes: Sequence[str], mode: int) -> Volume:
        self.apply(_claim(claim, access_modes, **self._storage), namespace)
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
            create = ("create", "--filename=-", *options, *_in(namespace))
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
            self.kubectl("delete", "pod", f"chmod-{claim}", *_in(namespace))
        finally:
            self.kubectl(*label, f"{POD_SECURITY_LABEL}=restricted")
        wait_for(lambda: not is_admitted("--dry-run=server"), f"namespace {namespace} to be restricted")

    def _exec_on_volume(self, namespace: str, claim: str) -> list[str]:
        """The pod is made on demand, because a test may have deleted it or drained its node."""
        name = f"files-{claim}"
        if not self.get("pod", name, namespace):
            self.apply(self._volume_pod(name, claim, "trap exit TERM; sleep infinity & wait"), namespace)
            self._wait_for_pod(namespace, name, "Running")
        return [*self._kubectl, "exec", "--stdin", name, *_in(namespace), "--"]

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


def _in(namespace: str | None) -> list[str]:
    return [f"--namespace={namespace}"] if namespace else []


def _claim(name: str, access_modes: Sequence[str], **fields: str) -> dict[str, Any]:
    spec = {"accessModes": list(access_modes), "resources": {"requests": {"storage": "1Gi"}}, **fields}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


@contextmanager
def open_cluster() -> Iterator[Cluster]:
    """A cluster that runs the operator. With STEADYTUNE_E2E_KEEP=1 it stays, and the next call reuses it."""
    keep = os.environ.get("STEADYTUNE_E2E_KEEP") == "1"
    context = os.environ.get("STEADYTUNE_E2E_CONTEXT")
    with _open_named(context, keep) if context else _open_lab(keep) as cluster:
        yield cluster


@contextmanager
def _open_named(context: str, keep: bool) -> Iterator[Cluster]:
    variables = ("STEADYTUNE_E2E_OPERATOR_IMAGE", "STEADYTUNE_E2E_TRAINER_IMAGE")
    operator_image, trainer_image = (os.environ.get(name) for name in variables)
    if not operator_image or not trainer_image:
        raise ClusterError(f"set {' and '.join(variables)} to images that the cluster {context} can run")
    if missing := [program for program in ("kubectl", "helm") if not shutil.which(program)]:
        raise ClusterError(f"testing on {context} needs {' and '.join(missing)} on PATH")

    cluster = NamedCluster(
        context, operator_image, trainer_image, os.environ.get("STEADYTUNE_E2E_STORAGE_CLASS")
    )
    cluster.kubectl("version", "--request-timeout=30s")
    with ExitStack() as cleanup:
        if not keep:
            cleanup.callback(cluster.uninstall)
        _announce(f"installing the chart on {context}")
        cluster.install()
        yield cluster


@contextmanager
def _open_lab(keep: bool) -> Iterator[Cluster]:
    home = Path(_run("bash", "-c", '. "$0" && printf %s "$LAB"', LAB_SCRIPTS / "env.sh").stdout)
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock, ExitStack() as cleanup:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClusterError(f"another process is using the lab in {home}; wait until it ends") from None

        _announce("installing what the lab lacks")
        _run(LAB_SCRIPTS / "install.sh")
        _announce("building the images (minutes the first time)")
        images = [
            _run(LAB_SCRIPTS / "image.sh", "build", name).stdout.strip() for name in ("operator", "trainer")
        ]

        if not keep:
            cleanup.callback(_run, LAB_SCRIPTS / "down.sh")
        _announce("starting the nodes")
        _run(LAB_SCRIPTS / "up.sh")
        _announce("loading the images")
        for image in images:
            _run(LAB_SCRIPTS / "image.sh", "load", image)

        _announce("installing the chart")
        lab = Lab(home, *images)
        # A run that was killed leaves its jobs behind, and they would take the processors from this one.
        leftovers = f"--selector={E2E_LABEL},kubernetes.io/metadata.name!={SYSTEM_NAMESPACE}"
        lab.kubectl("delete", "namespaces", leftovers, "--wait=false")
        pin = rf"--set=operator.nodeSelector.kubernetes\.io/hostname={lab.operator_node}"
        # Forced, because such a run may also have left the operator scaled down.
        lab.install(pin, "--force-conflicts")
        yield lab
