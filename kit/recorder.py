"""A pytest plugin that keeps each test's outcome in a file as it comes in, so that a time-out loses none."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--summary", type=Path, help="the JSON file for the outcomes")
    parser.addoption("--folder", dest="basetemp", help="the same as --basetemp")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("--summary")))


class Recorder:
    def __init__(self, summary: Path) -> None:
        self._summary = summary
        self._tests: dict[str, dict[str, Any]] = {}

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for name in ids:
            self._tests.setdefault(name, {"outcome": "not run"})
        self._write()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._tests[report.nodeid] = {"outcome": "failed", "error": report.longreprtext}
            self._write()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._tests[nodeid] = {"outcome": "unfinished"}
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = self._tests.setdefault(report.nodeid, {})
        test["seconds"] = round(test.get("seconds", 0) + report.duration, 2)
        test["properties"] = dict(report.user_properties)
        if test.get("outcome") != "failed" and (report.when == "call" or not report.passed):
            test["outcome"] = report.outcome
        if not report.passed:
            test.setdefault("error" if report.failed else "reason", report.longreprtext)
        self._write()

    def _write(self) -> None:
        counts = Counter(test["outcome"] for test in self._tests.values())
        tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        findings = [{"kind": "check", "name": "Tests", "value": tally, "met": _went_well(counts)}]
        for name, test in self._tests.items():
            name = name.rpartition("::")[2].removeprefix("test_")
            if test["outcome"] in ("failed", "unfinished"):
                findings.append({"kind": "check", "name": name, "value": test["outcome"], "met": False})
            if properties := test.get("properties"):
                findings.append({"kind": "figure", "name": name, "value": _show(properties), "met": None})
        draft = self._summary.with_suffix(".draft")
        draft.write_text(json.dumps({"findings": findings, "tests": self._tests}, default=str))
        draft.replace(self._summary)


def _went_well(counts: Counter[str]) -> bool:
    """pytest is content when every test is skipped."""
    return counts.keys() - {"skipped"} == {"passed"}


def _show(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_show(each)}" for key, each in value.items())
    return f"{value:.3g}" if isinstance(value, float) else str(value)
