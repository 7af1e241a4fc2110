"""What the commands do with a terminal that is gone, and with paths that would steer it."""

import os
import shutil
import subprocess

import pytest

from tests import tiny
from tests.runs import COMMAND, PATIENCE_SECONDS, Folder, merged

pytestmark = pytest.mark.long

ODD = "x\x1b[2J\x07\x9by"


def test_a_run_goes_on_when_nobody_reads_it_and_prints_no_control_code(base_spec, tmp_path):
    job = tiny.write_job(tmp_path / "job.yaml", merged(base_spec, {"nodes": 1, "training": {"epochs": 1}}))
    command = [COMMAND, "run", job, "--output", tmp_path / ODD]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert Folder(tmp_path / ODD).details("finish", "step") == [6]

    again = subprocess.run(command, capture_output=True, text=True, check=True)
    assert r"x\x1b[2J\x07\x9by/model" in again.stdout
    assert (again.stdout + again.stderr).replace("\n", "").isprintable()


def test_what_the_locale_cannot_encode_is_escaped(small_spec, tmp_path):
    job = tiny.write_job(tmp_path / "job.yaml", small_spec)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    shown = subprocess.check_output([COMMAND, "preview", job], env=ascii_only, encoding="ascii")

    assert r"\xabtrained\xbb" in shown


@pytest.fixture(scope="module")
def odd_folder(once, small_spec):
    from tests.forked import Forked

    def build(home):
        (folder := home / ODD).mkdir()
        shutil.copy(small_spec["data"]["train"], folder / f"{ODD}.jsonl")
        for name, path in {"job": f"{ODD}.jsonl", "misspelt": f"{ODD}.jsonx"}.items():
            tiny.write_job(folder / f"{name}.yaml", merged(small_spec, {"data": {"train": path}}))
        Forked(folder / "run", small_spec).run()

    return once("odd-folder", build) / ODD


@pytest.mark.parametrize(
    "arguments",
    [
        "validate {}/misspelt.yaml",
        "preview {}/misspelt.yaml",
        "run {}/misspelt.yaml --output {}/new",
        "validate {}/none.yaml",
        "validate {}/job.yaml --output {}/run",
        "checkpoints {}/run",
        "checkpoints {}",
        "report {}/run",
        "export {}/run --output {}/out",
        "export {}/run --output {}",
    ],
)
def test_a_path_is_printed_without_its_control_codes(odd_folder, command, arguments):
    result = command(*(word.format(odd_folder) for word in arguments.split()))

    printed = result.out + result.err
    assert printed.replace("\n", "").isprintable()
    assert r"x\x1b[2J" in printed or (arguments.startswith("validate {}/job") and printed)
