"""What the commands say of a script without running it."""

import json

import pytest

from tests import tiny
from tests.manual import REPOSITORY


@pytest.fixture
def job_of(tmp_path):
    def write(text, **script):
        (tmp_path / "train.py").write_bytes(text)
        return tiny.write_job(tmp_path / "job.yaml", {"script": script or {"path": "train.py"}})

    return write


@pytest.mark.parametrize(("name", "recovery"), [("grpo", "trainer"), ("loop", "protect")])
def test_the_examples_are_valid(command, name, recovery):
    said = json.loads(command("validate", REPOSITORY / f"examples/scripts/{name}.yaml", "--json").out)

    assert (said["recovery"], said["warnings"]) == (recovery, [])


def test_nothing_is_run_and_a_missing_package_is_named(command, job_of, tmp_path):
    text = f"\ufeffopen({str(tmp_path / 'ran')!r}, 'w')\r\nimport no_such_package\r\n"

    said = command("validate", job_of(text.encode()))

    assert (said.status, (tmp_path / "ran").exists()) == (0, False)
    assert "imports no_such_package" in said.err


@pytest.mark.parametrize("name", ["validate", "run"])
@pytest.mark.parametrize(
    ("text", "script", "words"),
    [
        (b"def broken(:", {}, "is not valid Python"),
        (b"", {"path": "trian.py"}, "trian.py is not a file"),
        (b"", {"module": "no_such.module"}, "finds nothing to run"),
    ],
)
def test_a_script_that_cannot_start_is_refused(command, job_of, tmp_path, name, text, script, words):
    said = command(name, job_of(text, **script), "--output", tmp_path / "run")

    assert (said.status, words in said.err) == (2, True), said.err
