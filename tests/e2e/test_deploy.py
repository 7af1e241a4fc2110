"""What gets installed: the chart, the manifests rendered from it, and the two images."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
import yaml

from steadytune import __version__
from tests.e2e.cluster import CHART, REPOSITORY, SYSTEM_NAMESPACE, Cluster, Workspace
from tests.e2e.prometheus import lab_value, tool

DEPLOY = REPOSITORY / "deploy"


def objects(manifests: str) -> list[dict[str, Any]]:
    return [document for document in yaml.safe_load_all(manifests) if document]


def render(cluster: Cluster, *options: str) -> dict[str, dict[str, Any]]:
    manifests = cluster.helm("template", "steadytune", str(CHART), *options).stdout
    return {obj["kind"]: obj for obj in objects(manifests)}


@pytest.mark.usefixtures("cluster")  # The lab brings helm.
def test_deploy_is_rendered_from_the_chart() -> None:
    rendered = subprocess.run([DEPLOY / "render.sh"], stdout=subprocess.PIPE, text=True, check=True).stdout
    committed = objects((DEPLOY / "steadytune.yaml").read_text())

    assert committed == objects(rendered), "deploy/ is out of date; run `make generate`"
    assert (committed[0]["kind"], committed[0]["metadata"]["name"]) == ("Namespace", SYSTEM_NAMESPACE)


def test_the_server_accepts_deploy(cluster: Cluster) -> None:
    result = cluster.kubectl("apply", f"--filename={DEPLOY}", "--dry-run=server", "--output=name")

    assert (
        "customresourcedefinition.apiextensions.k8s.io/finetunejobs.steadytune.dev" in result.stdout.split()
    )


def test_the_chart_lints(cluster: Cluster) -> None:
    cluster.helm("lint", "--strict", str(CHART))


def test_the_default_images_have_the_version_of_the_package(cluster: Cluster) -> None:
    [container] = render(cluster)["Deployment"]["spec"]["template"]["spec"]["containers"]

    assert container["image"] == f"steadytune-operator:{__version__}"
    assert {"name": "STEADYTUNE_TRAINER_IMAGE", "value": f"steadytune-trainer:{__version__}"} in container[
        "env"
    ]


def test_the_crd_outlives_the_release_and_can_be_left_out(cluster: Cluster) -> None:
    annotations = render(cluster)["CustomResourceDefinition"]["metadata"]["annotations"]

    assert annotations["helm.sh/resource-policy"] == "keep"
    assert "CustomResourceDefinition" not in render(cluster, "--set=crd.install=false")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("trainer.imgae=mine", "imgae"),
        ("namespaces=team", "want array"),
        ("namespaces={Team_A}", "does not match pattern"),
        ("namespaces={team,ours}", "ours is the operator's own"),
        ("prometheusRule.enabled=true,prometheusRule.overrides.Stale.for=3h", "no alert Stale"),
    ],
)
def test_a_bad_value_is_refused(cluster: Cluster, values: str, words: str) -> None:
    result = cluster.helm("template", str(CHART), "--namespace=ours", f"--set={values}", check=False)

    assert result.returncode == 1
    assert words in result.stderr


def test_named_namespaces_need_nothing_of_the_cluster_but_the_crd(cluster: Cluster) -> None:
    manifests = cluster.helm(
        "template", str(CHART), "--namespace=ours", "--set-string=namespaces={a,1}"
    ).stdout
    homes = [(obj["kind"], obj["metadata"].get("namespace")) for obj in objects(manifests)]

    assert [kind for kind, home in homes if home is None] == ["CustomResourceDefinition"]
    assert {home for kind, home in homes if kind == "RoleBinding"} == {"a", "1", "ours"}


def test_only_the_monitoring_namespace_may_read_the_metrics(cluster: Cluster) -> None:
    def policy(*values: str) -> dict:
        manifests = objects(cluster.helm("template", str(CHART), *values).stdout)
        found = {obj["kind"]: obj.get("spec") for obj in manifests}
        assert found["NetworkPolicy"].pop("podSelector") == found["Deployment"]["selector"]
        return found["NetworkPolicy"]

    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    assert policy()["ingress"] == [{"ports": [{"port": "metrics"}], "from": [monitoring]}]
    assert policy("--set-json=networkPolicy.metricsFrom=[]") == {"policyTypes": ["Ingress"]}


def test_pull_secrets_reach_the_operators_pod_and_its_settings(cluster: Cluster) -> None:
    ours = '--set-json=operator.imagePullSecrets=[{"name": "a"}]'
    jobs = '--set-json=trainer.imagePullSecrets=[{"name": "b"}, {"name": "c"}]'
    pod = render(cluster, ours, jobs)["Deployment"]["spec"]["template"]["spec"]

    assert pod["imagePullSecrets"] == [{"name": "a"}]
    assert {"name": "STEADYTUNE_TRAINER_PULL_SECRETS", "value": "b,c"} in pod["containers"][0]["env"]


def test_the_monitoring_objects_carry_the_charts_files(cluster: Cluster) -> None:
    options = [f"--set={name}.enabled=true" for name in ("dashboards", "prometheusRule", "serviceMonitor")]
    found = render(cluster, *options, "--set=prometheusRule.overrides.SteadytuneCheckpointStale.for=3h")
    rules = yaml.safe_load((CHART / "alerts.yaml").read_text())
    rules["groups"][0]["rules"][0]["for"] = "3h"
    monitor, service = found["ServiceMonitor"]["spec"], found["Service"]

    assert found["PrometheusRule"]["spec"] == rules
    assert found["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert {name: json.loads(text) for name, text in found["ConfigMap"]["data"].items()} == {
        path.name: json.loads(path.read_text()) for path in (CHART / "dashboards").iterdir()
    }
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_a_release_names_the_images_that_were_pushed(cluster: Cluster, tmp_path: Path) -> None:
    path = {"PATH": f"{os.environ['PATH']}:{lab_value('$TOOLS')}"}
    package = [REPOSITORY / "tools/package.sh", "example.com/operator:1", "example.com/trainer:1", tmp_path]
    subprocess.run(package, env=os.environ | path, check=True)
    chart = cluster.helm("template", str(tmp_path / f"steadytune-{__version__}.tgz")).stdout

    for manifests in (chart, (tmp_path / "steadytune.yaml").read_text()):
        assert 'image: "example.com/operator:1"' in manifests
        assert 'value: "example.com/trainer:1"' in manifests


@pytest.mark.usefixtures("cluster")  # The lab brings actionlint.
def test_the_workflows_lint() -> None:
    subprocess.run([tool("actionlint")], cwd=REPOSITORY, check=True)


@pytest.mark.parametrize(
    ("action", "namespace", "answer"),
    [
        ("create pods", "default", "yes"),
        ("update finetunejobs.steadytune.dev --subresource=status", "default", "yes"),
        ("get secrets/steadytune-key", SYSTEM_NAMESPACE, "yes"),
        ("update finetunejobs.steadytune.dev", "default", "no"),
        ("create pods --subresource=exec", "default", "no"),
        ("delete persistentvolumeclaims", "default", "no"),
        ("get secrets/steadytune-key", "default", "no"),
        ("get secrets/other", SYSTEM_NAMESPACE, "no"),
        ("list secrets", SYSTEM_NAMESPACE, "no"),
    ],
)
def test_the_operators_permissions(cluster: Cluster, action: str, namespace: str, answer: str) -> None:
    account = f"--as=system:serviceaccount:{SYSTEM_NAMESPACE}:steadytune-operator"
    result = cluster.kubectl(
        "auth", "can-i", *action.split(), account, f"--namespace={namespace}", check=False
    )

    assert result.stdout.split()[0] == answer


# -v makes Python say so whenever it has to compile a module from source.
PROBE = """
import getpass, importlib.util, json, os, subprocess, sys
command = [sys.executable, "-v", "-c", "import " + sys.argv[1]]
imports = subprocess.run(command, capture_output=True, text=True)
loaded = [line for line in imports.stderr.splitlines() if line.startswith("# code object from")]
print(json.dumps({
    "status": imports.returncode,
    "compiled": [line for line in loaded if line.endswith(".py")],
    "uid": os.getuid(),
    "user": getpass.getuser(),
    "torch": importlib.util.find_spec("torch") is not None,
}))
"""


@pytest.mark.parametrize(
    ("image", "modules", "has_torch"),
    [
        ("operator_image", "steadytune_operator.main", False),
        ("trainer_image", "steadytune_trainer.agent.server, peft, torch.distributed.fsdp", True),
    ],
    ids=["operator", "trainer"],
)
def test_an_image_works_under_any_uid_on_a_read_only_root(
    cluster: Cluster, workspace: Workspace, image: str, modules: str, has_torch: bool
) -> None:
    container = {
        "name": "probe",
        "image": getattr(cluster, image),
        "command": ["python", "-c", PROBE, modules],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    spec = {
        "restartPolicy": "Never",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 12345,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }
    namespace = workspace.namespace
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}, namespace)
    cluster.wait_for(
        lambda: cluster.get("pod", "probe", namespace)["status"]["phase"] in ("Succeeded", "Failed"),
        "the probe to end",
        timeout=300,
    )

    found = json.loads(cluster.kubectl("logs", "probe", f"--namespace={namespace}").stdout)
    assert found == {"status": 0, "compiled": [], "uid": 12345, "user": "steadytune", "torch": has_torch}
