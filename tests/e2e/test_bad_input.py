"""A user's mistake is refused by the API server, or is explained in the status without a restart loop."""

import json

import pytest

from steadytune.spec.jobfile import parse_spec
from tests import spec_cases, tiny
from tests.e2e.commands import wait_for
from tests.runs import merged
from tests.trainer.data import spec_cases as data_cases


def try_apply(cluster, namespace, changes, name="tiny"):
    body = json.dumps(tiny.job(merged(spec_cases.MINIMAL, changes), name))
    options = ("--filename=-", "--dry-run=server", "--output=json", f"--namespace={namespace}")
    return cluster.kubectl("apply", *options, stdin=body, check=False)


def test_the_api_server_judges_specs_as_a_local_run_does(cluster, workspace):
    invalid = [*spec_cases.INVALID, *data_cases.INVALID, ({"storage": None}, "spec.storage: Required")]
    said = [(changes, words, try_apply(cluster, workspace.namespace, changes)) for changes, words in invalid]
    assert [
        (changes, got.stderr) for changes, words, got in said if not got.returncode or words not in got.stderr
    ] == []
    for changes in spec_cases.VALID + data_cases.VALID:
        result = try_apply(cluster, workspace.namespace, changes)
        assert result.returncode == 0, result.stderr
        assert parse_spec(json.loads(result.stdout)["spec"]) == parse_spec(
            merged(spec_cases.MINIMAL, changes)
        )


def test_the_recipe_and_the_storage_cannot_be_edited(cluster, workspace):
    cluster.apply(tiny.job(spec_cases.MINIMAL | {"suspend": True}), workspace.namespace)

    for changes, allowed in [
        *spec_cases.EDITS,
        *data_cases.EDITS,
        ({"storage": {"path": "elsewhere"}}, False),
    ]:
        result = try_apply(cluster, workspace.namespace, changes)
        assert (result.returncode == 0, "cannot be edited" in result.stderr) == (allowed, not allowed), (
            changes
        )


def test_a_scripts_recipe_and_size_are_edited_only_where_the_job_allows_it(cluster, workspace):
    stored = spec_cases.AS_SCRIPT | {"suspend": True}
    cluster.apply(tiny.job(merged(spec_cases.MINIMAL, stored)), workspace.namespace)

    for changes, words in [
        ({"script": {"path": "train.py", "args": ["a"]}}, "set script.allowChanges"),
        ({"script": {"path": "train.py", "args": ["a"], "allowChanges": True}}, ""),
        ({"nodes": 2}, "set script.resizable"),
        ({"nodes": 2, "script": {"path": "train.py", "resizable": True}}, ""),
        (spec_cases.MINIMAL | {"script": None}, "whether script is set cannot be edited"),
    ]:
        result = try_apply(cluster, workspace.namespace, stored | changes)
        assert (result.returncode == 0, words in result.stderr) == (not words, True), result.stderr


def test_what_keeps_a_job_from_starting_is_said_once(new_job, workspace):
    workspace.claim("single", ["ReadWriteOnce"])
    workspace.claim("locked", writable=False)
    cases = {
        "single": (
            {"storage": {"claimName": "single"}, "nodes": 2},
            "Use a ReadWriteMany claim, or set spec.nodes",
        ),
        "locked": ({"storage": {"claimName": "locked"}}, "spec.storage.path: user 65532 cannot write to"),
        "typo": ({"podTemplate": {"spec": {"nodeSelecter": {}}}}, 'unknown field "spec.nodeSelecter"'),
        "gpus": ({"resources": {"limits": {"nvidia.com/gpu": "many"}}}, "a whole number of GPUs"),
        "file": ({"data": {"train": "nothing.jsonl"}}, "spec.data.train: /mnt/volume/nothing.jsonl does not"),
        "1.target-" + "x" * 200: (
            {"lora": {"targets": ["q_prog"]}},
            "spec.lora.targets: q_prog matches no layer",
        ),
    }
    jobs = [
        (new_job(name, **{"nodes": 1, **changes}).apply(), words) for name, (changes, words) in cases.items()
    ]

    for job, words in jobs:
        status = job.phase("Failed")
        assert words in status["message"]
        assert status["restarts"] == 0
        notices = wait_for(job.notices, "the Event")
        assert [message for _, message in notices] == [status["message"]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"storage": {"claimName": "later"}},
            "spec.storage.claimName: the PersistentVolumeClaim later does not",
        ),
        ({"resources": {"limits": {"nvidia.com/gpu": 999}}}, "Insufficient nvidia.com/gpu"),
        ({"image": "Not An Image"}, "InvalidImageName"),
        ({"podTemplate": {"spec": {"hostNetwork": True}}}, "violates PodSecurity"),
    ],
)
def test_a_pending_job_says_what_it_waits_for(new_job, workspace, changes, words):
    job = new_job(nodes=1, **changes).apply()

    status = job.until(lambda status: words in status["message"], "it said why")
    assert (status["phase"], status["restarts"]) == ("Pending", 0)
    if "storage" in changes:
        assert job.pods() == []
        workspace.claim("later")
        wait_for(job.pods, "the job to go on")
