"""The platform team's side of a job: Prometheus watches while the chart is upgraded, removed and put back."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from steadytune.protocol import RECENT
from tests.e2e.cluster import CHART, SYSTEM_NAMESPACE
from tests.e2e.commands import wait_for
from tests.e2e.prometheus import dashboard_queries, scraping, tool

RELEASE = ("steadytune", f"--namespace={SYSTEM_NAMESPACE}")
ALERT_CASES = Path(__file__).with_name("alert_cases.yaml")


@pytest.mark.usefixtures("cluster")  # The lab brings promtool.
def test_each_alert_fires_when_it_should_and_only_then():
    subprocess.run([tool("promtool"), "test", "rules", ALERT_CASES], check=True)

    (group,) = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"]
    cases = [
        case for test in yaml.safe_load(ALERT_CASES.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(rule["alert"], fires) for rule in group["rules"] for fires in (True, False)}


@pytest.fixture
def reinstall(cluster, tmp_path):
    """Puts the release back as it was, at the latest when the test ends."""
    values = tmp_path / "values.json"
    values.write_text(cluster.helm("get", "values", *RELEASE, "--output=json").stdout)

    def reinstall():
        cluster.install(f"--values={values}")
        values.unlink()

    yield reinstall
    if values.exists():
        reinstall()


def newer_chart(folder):
    """The chart, with one more column in its CRD."""
    crd = shutil.copytree(CHART, folder / "chart") / "templates/crd.yaml"
    columns = "additionalPrinterColumns:\n"
    added = "    - {name: Newer, type: string, jsonPath: .status.phase}\n"
    crd.write_text(crd.read_text().replace(columns, columns + added))
    return str(folder / "chart")


def test_a_job_saves_and_fails_through_an_upgrade_and_an_uninstall(cluster, new_job, reinstall, tmp_path):
    last = RECENT + 16
    job = new_job(nodes=1, training={"epochs": None, "maxSteps": last}, checkpoint={"everySteps": 1})
    namespace = job.workspace.namespace
    gates = [job.add_fault("gate", 0, step) for step in (3, 5, 8, last - 2)]

    def ours(name, more=""):
        return f'steadytune_{name}{{namespace="{namespace}",finetunejob="tiny"{more}}}'

    def may(action, where, account=f"{SYSTEM_NAMESPACE}:steadytune-operator"):
        question = (*action.split(), f"--namespace={where}", f"--as=system:serviceaccount:{account}")
        return cluster.kubectl("auth", "can-i", *question, check=False).stdout.startswith("yes")

    with scraping(cluster, tmp_path) as prometheus:
        job.apply().reach(gates[0])
        prometheus.until(ours("checkpoint_commit_seconds_count"), 2)
        (pod,) = job.members()

        options = [f"--set={name}.enabled=true" for name in ("networkPolicy", "userRoles", "dashboards")]
        options += [f"--set=namespaces={{{namespace}}}", "--reuse-values", "--wait"]
        cluster.helm("upgrade", *RELEASE, newer_chart(tmp_path), *options)
        assert "NEWER" in job.kubectl("get", "ftj").stdout
        assert (may("create pods", namespace), may("create pods", "default")) == (True, False)
        job.kubectl("create", "rolebinding", "user", "--clusterrole=steadytune-edit", "--serviceaccount=a:b")
        wait_for(lambda: may("create ftj", namespace, "a:b"), "the user to be let in")
        assert not may("update ftj --subresource=status", namespace, "a:b")

        # The operator that now has only this namespace sees saves fail, and restarts a worker.
        job.workspace.shell(f"chmod a-w {job.folder}/checkpoints")
        job.open(gates[0])
        job.reach(gates[1])
        prometheus.until(ours("checkpoint_failures_total"), 2)
        prometheus.until(ours("steps_at_risk"), 2)
        prometheus.until(f'count(ALERTS{{alertname="SteadytuneSavesFailing",namespace="{namespace}"}})', 1)
        job.workspace.shell(f"chmod a+w {job.folder}/checkpoints")
        assert job.status()["restarts"] == 0
        job.signal_worker(0)
        job.reach(gates[2])
        prometheus.until(ours("checkpoint_step"), 7)

        # More saves than a report lists go by without an operator.
        cluster.helm("uninstall", *RELEASE, "--wait")
        wait_for(lambda: not cluster.get("pods", namespace=SYSTEM_NAMESPACE), "the operator to be gone")
        job.open(gates[2])
        job.reach(gates[3])
        prometheus.until('count(ALERTS{alertname="SteadytuneOperatorDown"})', 1)
        reinstall()
        job.open(gates[3])

        assert job.phase("Succeeded")["restarts"] == 1
        assert [each["metadata"]["uid"] for each in job.pods()] == [pod["metadata"]["uid"]]
        assert job.details("start", "step") == [0, 4], "the step whose save failed was still in memory"
        assert job.details("commit", "step") == [1, 2, *range(4, last + 1)]
        prometheus.until(ours("phase", ',phase="Succeeded"'), 1)
        for latency in ("blocked", "write", "commit"):
            took = [timings[f"{latency}Seconds"] for timings in job.details("commit", "timings")]
            counts = prometheus.numbers(ours(f"checkpoint_{latency}_seconds_count"))
            assert (counts[-1], counts) == (last - 1, sorted(counts)), "three operators kept one count"
            assert prometheus.value(ours(f"checkpoint_{latency}_seconds_sum")) == pytest.approx(sum(took))

        panels = {
            key: prometheus.numbers(query) for key, query in dashboard_queries(namespace, "tiny").items()
        }
        assert [key for key, numbers in panels.items() if not numbers] == []
        shown = {title: numbers for (_, title, _), numbers in panels.items()}
        assert (shown["Progress"][-1], shown["Restarts by cause"][-1], shown["Failed saves"][-1]) == (1, 1, 2)
        assert 0 < shown["Useful share of time"][-1] < 1
        assert max(shown["Tokens per second"]) > 0
        assert prometheus.value(ours("restart_causes_total", ',cause="Crash"')) == 1

        job.kubectl("delete", "finetunejob/tiny")
        prometheus.until(f'count({{__name__=~"steadytune_.*",namespace="{namespace}"}})', None)
