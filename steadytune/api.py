"""steadytune from Python. None of it imports torch: a job trains in processes of its own."""

import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from steadytune.errors import BadInput, RunFailed
from steadytune.spec import API_VERSION, KIND, AnySpec
from steadytune.status.checkpoints import CheckpointStatus
from steadytune.store import checkpoints, choice, logs
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Damaged
from steadytune.store.record import read_any_record

PathLike = str | os.PathLike[str]
_BAD_INPUT = 2
CALLER_VARIABLE = "STEADYTUNE_CALLER"
"""Holds the id of the process that has started `steadytune run`. When that dies, the run saves and stops."""
ERROR_VARIABLE = "STEADYTUNE_ERROR_DESCRIPTOR"
"""Holds the descriptor of a file to which the command writes its error, instead of printing it."""


@dataclass(frozen=True)
class Run:
    """A run folder. Each property reads it afresh, so it also follows a job that is running."""

    path: Path

    @property
    def spec(self) -> AnySpec | None:
        """With its defaults. None until the job has passed its checks."""
        record = read_any_record(RunFolder(self.path))
        return record.spec if record else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return logs.read_log(RunFolder(self.path).metrics, logs.is_metrics).lines

    @property
    def events(self) -> list[dict[str, Any]]:
        """The lines of `events.jsonl`."""
        return logs.read_log(RunFolder(self.path).events, logs.is_event).lines

    @property
    def checkpoints(self) -> list[CheckpointStatus]:
        """Oldest first, without those that are known to be damaged. Their paths start at the run folder."""
        found = []
        for each in checkpoints.committed(RunFolder(self.path)):
            with suppress(Damaged):
                if not each.known_damage():
                    found.append(each.status(each.read_manifest()))
        return found

    @property
    def export(self) -> Path | None:
        """The model or adapter, once it has been written."""
        return _if_whole(RunFolder(self.path).export)

    @property
    def merged(self) -> Path | None:
        return _if_whole(RunFolder(self.path).merged)


def _if_whole(export: Path) -> Path | None:
    return export if (export / "steadytune.json").is_file() else None


def open_run(folder: PathLike) -> Run:
    return Run(choice.open_run(Path(folder)).path)


def run(job: PathLike | Mapping[str, Any], output: PathLike, set: Mapping[str, Any] | None = None) -> Run:
    """As `steadytune run`: it trains on this machine, or resumes, and returns when the job has succeeded.

    `job` is a job file, or a FineTuneJob or its spec as a dict, whose paths start at the working directory.
    `set` changes fields, as in `{"training.learningRate": 1e-4}`. It raises `BadInput` for a mistake in the
    job, and `RunFailed` for any other failure. An interrupt saves before it is raised.
    """
    if not importlib.util.find_spec("steadytune_trainer"):
        raise BadInput("Running a job needs the trainer. Install steadytune with the [trainer] extra.")
    text, name = "", "-"
    if isinstance(job, Mapping):
        text = _as_json(job if "spec" in job else {"apiVersion": API_VERSION, "kind": KIND, "spec": job})
    else:
        name = str(Path(job).absolute())
    command = [sys.executable, "-P", "-m", "steadytune_trainer", "run", name, f"--output={os.fspath(output)}"]
    command += [f"--set={field}={_as_json(value)}" for field, value in (set or {}).items()]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as error_file:
        status = _call(command, text, error_file.fileno())
        error_file.seek(0)
        error = error_file.read().strip()
    if status:
        message = error or f"The run ended with status {status}."
        raise BadInput(*message.split("\n")) if status == _BAD_INPUT else RunFailed(message)
    return open_run(output)


def _as_json(value: object) -> str:
    def plain(each: Any) -> object:
        if isinstance(each, os.PathLike):
            return os.fspath(each)
        if isinstance(each, Mapping):
            return dict(each)
        raise BadInput(f"A job cannot hold a {type(each).__name__}. Use text, numbers, lists and dicts.")

    return json.dumps(value, ensure_ascii=False, default=plain)


def _call(command: list[str], job: str, error_descriptor: int) -> int:
    """Its output goes through `sys.stderr`, which a notebook shows. An interrupt reaches it only from us."""
    environment = os.environ | {CALLER_VARIABLE: str(os.getpid()), ERROR_VARIABLE: str(error_descriptor)}
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[error_descriptor],
        env=environment,
        start_new_session=True,
    ) as process:
        assert process.stdin
        assert process.stdout
        output = io.TextIOWrapper(process.stdout, errors="replace")
        try:
            with process.stdin:  # A job is UTF-8 in any locale. A lone surrogate goes as its JSON escape.
                process.stdin.write(job.encode(errors="backslashreplace"))
            _relay(output)
        except BaseException:  # An interrupt, or an exit that a signal's handler has asked for.
            try:
                process.send_signal(signal.SIGTERM)
                _relay(output)
            finally:
                process.kill()
            raise
    return process.returncode


def _relay(output: IO[str]) -> None:
    for line in output:
        print(line, end="", file=sys.stderr, flush=True)
