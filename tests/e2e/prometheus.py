"""A real Prometheus that scrapes the operator's Service, and the dashboards' queries to put to it."""

import json
import math
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from string import Template
from urllib.parse import urlencode

from tests.e2e.cluster import CHART, LAB_SCRIPTS, SYSTEM_NAMESPACE
from tests.e2e.commands import wait_for
from tests.runs import free_port

METRICS_PATH = f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/services/steadytune-metrics:metrics/proxy/metrics"


@cache
def lab_value(word):
    command = ["bash", "-c", f'. "$0" && printf %s "{word}"', LAB_SCRIPTS / "env.sh"]
    return subprocess.check_output(command, text=True)


def tool(name):
    path = shutil.which(name, path=f"{lab_value('$TOOLS')}:{os.environ['PATH']}")
    assert path, f"this test needs {name} on PATH"
    return path


class Prometheus:
    def __init__(self, enter, port):
        self._enter, self._port, self.began = enter, port, time.time()

    def ask(self, path, **arguments):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urlencode(arguments)}"
        done = subprocess.run([*self._enter, "curl", "--silent", "--noproxy", "*", url], capture_output=True)
        if not done.stdout.startswith(b"{"):  # It is still starting.
            return None
        answer = json.loads(done.stdout)
        assert answer["status"] == "success", (arguments, answer)
        return answer["data"]

    def value(self, query):
        """The present value of a query that has one series, or None if it has none."""
        found = (self.ask("query", query=query) or {}).get("result", [])
        assert len(found) <= 1, found
        return float(found[0]["value"][1]) if found else None

    def until(self, query, value):
        wait_for(lambda: self.value(query) == value, f"{query} to be {value}", timeout=60)

    def numbers(self, query):
        """Every finite value that a query has had."""
        now = round(time.time(), 3)
        start = now - math.ceil(now - self.began)  # So that the last point is the present.
        found = self.ask("query_range", query=query, start=start, end=now + 0.5, step=1)["result"]
        values = [float(value) for series in found for _, value in series["values"]]
        return list(filter(math.isfinite, values))


@contextmanager
def scraping(cluster, folder):
    """It runs beside the API server, and reaches the Service through a proxy that serves nothing else."""
    if cluster.is_lab:
        enter = ["nsenter", "--net", f"--target={lab_value('$(pid_of hub)')}"]
        kubectl = [tool("kubectl"), f"--kubeconfig={lab_value('$RUN')}/admin.conf"]
    else:
        enter, kubectl = [], ["kubectl", f"--context={os.environ['STEADYTUNE_E2E_CONTEXT']}"]
    proxy_port, port = free_port(), free_port()
    target = {"job_name": "steadytune", "metrics_path": METRICS_PATH}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(CHART / "alerts.yaml")],
        "scrape_configs": [target | {"static_configs": [{"targets": [f"127.0.0.1:{proxy_port}"]}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    commands = [
        [*kubectl, "proxy", f"--port={proxy_port}", f"--accept-paths=^{METRICS_PATH}$"],
        [tool("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=data"],
    ]
    commands[1] += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"]
    with ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen([*enter, *command], cwd=folder))
            stack.callback(process.kill)
        yield Prometheus(enter, port)


def dashboard_queries(namespace, job):
    """Each panel's and annotation's queries, by dashboard, title and legend."""
    chosen = {
        "namespace": namespace,
        "finetunejob": job,
        "window": "1h",
        "__range": "1h",
        "__rate_interval": "1m",
    }
    queries = {}
    for path in sorted((CHART / "dashboards").glob("*.json")):
        board = json.loads(path.read_text())
        for marks in board["annotations"].get("list", []):
            queries[board["uid"], marks["name"], "marks"] = marks["expr"]
        for panel in board["panels"]:
            for target in panel["targets"] if panel["type"] != "row" else []:
                queries[board["uid"], panel["title"], target["legendFormat"]] = target["expr"]
    return {key: Template(query).substitute(chosen) for key, query in queries.items()}
