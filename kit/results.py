"""The results: a JSON file that is whole at any moment, and the table."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

WIDTH = 200
_MARKS = {("check", False): "FAILED", ("target", True): "met", ("target", False): "MISSED"}


class Results:
    def __init__(self, path: Path, machine: dict[str, Any], parts: Iterable[str]) -> None:
        self._path, self._machine = path, machine
        self._began = datetime.now(UTC).isoformat(timespec="seconds")
        self._parts: dict[str, dict[str, Any]] = {name: {"outcome": "not run"} for name in parts}
        self._write()

    @property
    def passed(self) -> bool:
        """A missed target does not count, as it may be the disk's or the card's doing."""
        return all(part["outcome"] == "passed" for part in self._parts.values())

    def add(self, name: str, result: dict[str, Any]) -> None:
        self._parts[name] = result
        self._write()

    def _write(self) -> None:
        found = {"passed": self.passed, "began": self._began, "machine": self._machine, "parts": self._parts}
        draft = self._path.with_name(f"{self._path.name}.draft")
        draft.write_text(json.dumps(found, indent=1))
        draft.replace(self._path)

    def table(self) -> str:
        facts = dict(self._machine)
        cards = ", ".join(f"{each['name']} ({each['bytes'] / 2**30:.0f} GiB)" for each in facts.pop("gpus"))
        lines = [cards or "A rehearsal on the CPU, whose figures say nothing about a GPU."]
        lines += [", ".join(f"{name} {value}" for name, value in facts.items()), ""]
        lines.append(f"{'Part':<18}{'Result':<11}{'Seconds':>7}  Findings")
        for name, part in self._parts.items():
            seconds = f"{part['seconds']:.0f}" if "seconds" in part else ""
            start = f"{name:<18}{part['outcome']:<11}{seconds:>7}"
            for finding in list(map(_show, part.get("findings", []))) or [""]:
                lines.append(f"{start}  {finding}".rstrip()[:WIDTH])
                start = " " * len(start)
        failed = [name for name, part in self._parts.items() if part["outcome"] != "passed"]
        verdict = f"These parts did not pass: {', '.join(failed)}." if failed else "All parts passed."
        return "\n".join([*lines, "", f"{verdict} The results are in {self._path}."])


def _show(finding: dict[str, Any]) -> str:
    mark = _MARKS.get((finding["kind"], finding["met"]))
    return f"{f'[{mark}] ' if mark else ''}{finding['name']}: {finding['value']}"
