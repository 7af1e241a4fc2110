"""The operator's side of docs/security.md."""

import base64
import json
from contextlib import closing

import pytest
from aiohttp import web

from steadytune.protocol import Report, token_hash
from steadytune_operator.kube import core, custom
from steadytune_operator.pods import UID_LABEL
from steadytune_operator.tokens import job_token
from tests.e2e.cluster import SYSTEM_NAMESPACE
from tests.e2e.simulated.control_plane import Operator
from tests.e2e.simulated.jobs import Job


def test_a_gpu_pod_passes_the_restricted_level_with_any_uid_and_needs_no_secret_read(new_job):
    trainer = {
        "name": "trainer",
        "env": [{"name": "NCCL_IB_HCA", "value": "mlx5"}],
        "resources": {"limits": {"rdma/hca": 1}},
    }
    template = {"spec": {"securityContext": {"runAsUser": 1000770000}, "containers": [trainer]}}
    model = {"name": "m", "tokenSecret": {"name": "hf"}}
    job = new_job(model=model, resources={"limits": {"nvidia.com/gpu": 8}}, podTemplate=template)
    job.running()

    assert job.pod(1)["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": "8",
        "rdma/hca": "1",
    }
    assert job.agent(1).config.workers == 8
    account = f"--as=system:serviceaccount:{SYSTEM_NAMESPACE}:steadytune-operator"
    assert "secrets" not in job.kubectl("auth", "can-i", "--list", account)


def test_a_pod_that_is_not_restricted_is_refused_there(new_job):
    new_job(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}}).says("violates PodSecurity")


def test_a_job_stays_in_its_namespace_and_none_runs_in_the_operators(plane, nodes, new_job):
    stray = new_job(podTemplate={"metadata": {"namespace": SYSTEM_NAMESPACE}})
    inside = Job(plane, nodes, SYSTEM_NAMESPACE)

    assert "only labels and annotations can be set" in stray.phase("Failed")["message"]
    assert "the operator's own namespace" in inside.phase("Failed")["message"]
    assert plane.call("GET", core(SYSTEM_NAMESPACE, "pods"))["items"] == []


@pytest.mark.parametrize("path", ["../other/rows.jsonl", "/etc/passwd"])
def test_a_path_that_leaves_the_volume_gets_no_pod(new_job, path):
    job = new_job(data={"train": path})

    assert "spec.data.train" in job.phase("Failed")["message"]
    assert job.pods() == {}


def test_a_pod_that_only_bears_the_jobs_labels_is_not_deleted(plane, namespace, new_job):
    job = new_job(nodes=1)
    job.running()
    pod = job.pod(0)
    copy = {"metadata": {"name": "mine", "labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}
    plane.call("POST", core(namespace, "pods"), copy)

    job.edit(suspend=True).phase("Suspended")
    job.wait(lambda: list(job.pods()) == ["mine"], "the job's own pod to go")
    job.edit(suspend=False).running(restarts=1)
    assert "deletionTimestamp" not in job.pods()["mine"]["metadata"]


def test_bad_reports_harm_no_other_job_and_no_token_is_shown(plane, nodes, operator, new_job):
    valid = Report(store_port=1, version=10**6, attempt=1, action="run").plain()
    answers = [
        "x" * (2 << 20),
        "not JSON",
        "[" * 100_000,
        json.dumps(valid | {"workers": [{"rank": 0, "pid": 0}] * 30_000}),
        json.dumps(valid | {"progress": {"firstStep": 0, "step": 10**400, "totalSteps": 1}}),
        json.dumps(valid | {"progress": {"firstStep": 0, "step": 1, "totalSteps": 1, "loss": float("nan")}}),
    ]
    bad, good = new_job("bad", nodes=len(answers) + 1), new_job("good")
    bad.running(), good.running()

    def refuse(_):
        raise web.HTTPBadRequest

    # The last agent reports a failure and then refuses its orders, which the operator logs.
    *liars, stubborn = (bad.agent(index) for index in range(len(answers) + 1))
    stubborn.obey = refuse
    for agent, answer in zip(liars, answers, strict=True):
        nodes.do(agent.answer_with, answer)
    bad.wait(
        lambda: all(agent.false_answers > 1 for agent in liars), "each answer to be heard and asked for again"
    )
    nodes.do(stubborn.fail)
    bad.wait(lambda: "was not delivered (400)" in operator.log.read_text(), "an order to be refused")

    nodes.do(good.agent().fail)
    good.running(restarts=1)
    assert operator.is_healthy()
    assert 'finetunejob="good"' in operator.metrics()
    assert bad.status()["step"] < 10**6

    key = plane.call("GET", core(SYSTEM_NAMESPACE, "secrets", "steadytune-key"))["data"]["key"]
    token = job_token(base64.b64decode(key), bad.uid)
    assert token_hash(token) == stubborn.config.token_hash != good.agent().config.token_hash
    shown = operator.log.read_text() + operator.metrics() + bad.kubectl("get", "ftj,pods,events", "-ojson")
    assert token not in shown
    assert base64.b64decode(key).decode() not in shown


def test_an_operator_for_named_namespaces_needs_no_other_and_is_unhealthy_without_its_rights(
    plane, nodes, operator
):
    served, other = [plane.namespace(), plane.namespace()], plane.namespace()
    operator.close()
    try:
        with closing(Operator(plane, served).start()) as narrow:
            ignored, *jobs = (Job(plane, nodes, namespace) for namespace in (other, *served))
            for job in jobs:
                job.running()
            assert ignored.status() == {}

            jobs[1].kubectl("delete", "rolebindings", "--all")
            jobs[1].wait(lambda: not narrow.is_healthy(), "the probe to fail")
    finally:
        operator.install().start()
    ignored.running()


def policy_of(job):
    path = custom("networking.k8s.io/v1", job.namespace, "networkpolicies")
    (policy,) = job.plane.call("GET", f"{path}?labelSelector={UID_LABEL}={job.uid}")["items"]
    return policy


def test_each_job_admits_only_its_pods_the_operator_and_its_sidecars_ports(new_job):
    sidecar = {"name": "board", "image": "board", "ports": [{"containerPort": n} for n in (6006, 8701)]}
    sidecar["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    job, other = new_job(podTemplate={"spec": {"containers": [sidecar]}}), new_job("other")
    job.running()
    other.running()

    policy, own_pods = policy_of(job), {"matchLabels": {UID_LABEL: job.uid}}
    deployment = job.plane.kubectl("get", "deployments", "--all-namespaces", "--output=json")
    (operator,) = json.loads(deployment)["items"]
    from_operator = {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": operator["metadata"]["namespace"]}
        },
        "podSelector": operator["spec"]["selector"],
    }
    assert policy["spec"] == {
        "podSelector": own_pods,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": own_pods}]},
            {"from": [from_operator], "ports": [{"port": 8700, "protocol": "TCP"}]},
            {"ports": [{"port": 6006, "protocol": "TCP"}]},
        ],
    }
    assert {each["name"] for each in policy["metadata"]["ownerReferences"]} == {"job", *job.pods()}
    assert len(policy_of(other)["spec"]["ingress"]) == 2
