"""The kit's own logic, in a real bundle whose benchmarks and tests are stand-ins."""

import json
import os
import random
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kit import pack, parts, runner
from tests.runs import wait_for

BENCHMARK = """
import json, os, subprocess, sys, time
from pathlib import Path

name, home = sys.argv[1], Path(os.environ["STAND_IN_HOME"])
options = dict(each.removeprefix("--").partition("=")[::2] for each in sys.argv[2:])
behaviour = os.environ.get(name, "pass")
kind = "check" if behaviour == "wrong" else "target"
findings = [{"kind": kind, "name": "Speed", "value": name, "met": behaviour == "pass"}]
samples = {"options": options}
if behaviour == "import":
    import carried, psutil
    samples |= {"carried": os.listdir(carried.__path__[0]), "psutil": psutil.__file__}
    samples |= {"rows": Path(options["data"]).read_text(), "libraries": os.listdir("bitsandbytes")}
if behaviour != "silent":
    Path(options["summary"]).write_text(json.dumps({"findings": findings, "samples": samples}))
# Like an agent whose driver has died: in a session of its own, and with no parent.
subprocess.run(f"sleep 600 & echo $! >{name}.draft; mv {name}.draft {name}.pid", shell=True, cwd=home,
               start_new_session=True)
time.sleep(600 * (behaviour == "hang"))
sys.exit("It broke." if behaviour == "crash" else 0)
"""
TESTS = """
import os, time, pytest
from pathlib import Path

on_gpu = pytest.mark.{marker}

@on_gpu
def test_good(record_property, request):
    record_property("peakBytes", 123)
    assert request.config.getoption("--rehearse")

@on_gpu
def test_bad():
    assert 1 + 1 == 3

@on_gpu
def test_skipped():
    pytest.skip("needs two GPUs")

def test_unmarked():
    pass

@on_gpu
def test_endless():
    time.sleep(600)
""".format(marker="gpu")  # Or the kit would take this file for one with such tests.


def wheel(folder, name, *files):
    with zipfile.ZipFile(folder / f"{name}.whl", "w") as archive:
        for file in files:
            archive.writestr(file, "")
    return folder / f"{name}.whl"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    home = tmp_path_factory.mktemp("kit")
    libraries = [
        f"bitsandbytes/libbitsandbytes_{each}.so" for each in ("cpu", "cuda130", "cuda118", "rocm72")
    ]
    wheels = [
        wheel(home, f"carried-1-cp3{sys.version_info.minor}-cp3{sys.version_info.minor}-any", "carried/a.py"),
        wheel(home, "bitsandbytes-0.1-py3-none-any", *libraries),
        wheel(home, f"psutil-{psutil.__version__}-cp39-cp39-any", "psutil/__init__.py"),
    ]
    (data := home / "rows.jsonl").write_text("packed rows")
    pack.pack(home / "real.pyz", wheels, data)
    with zipfile.ZipFile(home / "real.pyz") as real, zipfile.ZipFile(home / "kit.pyz", "w") as changed:
        for name in real.namelist():
            if not (name == "benchmarks/__main__.py" or "/test_" in name):
                changed.writestr(name, real.read(name))
        changed.writestr("benchmarks/__main__.py", BENCHMARK)
        changed.writestr("tests/test_stand_ins.py", TESTS)
        changed.writestr("tests/test_of_the_operator.py", "import what_the_machine_lacks")
    for name in ("benchmarks", "tests"):
        (home / "installed" / name).mkdir(parents=True)
        (home / "installed" / name / "__init__.py").write_text("raise ImportError('Not ours.')")
    return home / "kit.pyz"


@pytest.fixture
def kit(bundle, tmp_path):
    started, installed = [], bundle.with_name("installed")

    def start(*arguments, bundle=bundle, **behaviours):
        environment = os.environ | {"STAND_IN_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""} | behaviours
        # As it is, the kit would compile pytest anew for each run.
        environment |= {"PYTHONPYCACHEPREFIX": "", "PYTHONPATH": str(installed)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, bundle, *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def finish(process, status):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def results(home):
    return json.loads((home / "kit-results.json").read_text())


def outcomes(home):
    return {name: part["outcome"] for name, part in results(home)["parts"].items()}


def assert_nothing_is_left(home, processes):
    pids = [int(path.read_text()) for path in home.glob("*.pid")]
    assert len(pids) == processes
    assert not any(map(psutil.pid_exists, pids))
    assert not [path for path in home.iterdir() if path.is_dir()]


def test_the_chosen_parts_run_with_what_the_bundle_carries(kit, tmp_path):
    output = finish(kit("slow", "--rehearse", "job", job="import"), 0)

    found = results(tmp_path)
    assert list(outcomes(tmp_path).items()) == [("slow", "passed"), ("job", "passed")]
    assert found["passed"]
    assert found["machine"]["torch"].startswith("2.")
    samples = found["parts"]["job"]["samples"]
    assert (samples["carried"], samples["rows"]) == (["a.py"], "packed rows")
    assert sorted(samples["libraries"]) == ["libbitsandbytes_cpu.so", "libbitsandbytes_cuda130.so"]
    assert samples["psutil"] == psutil.__file__  # The machine has that very version.
    assert "[met] Speed: slow" in output
    assert "[MISSED] Speed: job" in output
    assert output.endswith("All parts passed. The results are in kit-results.json.\n")
    assert_nothing_is_left(tmp_path, processes=2)


def test_a_part_that_hangs_or_fails_does_not_stop_the_rest(kit, tmp_path):
    behaviours = {"scale": "hang", "job": "crash", "saves": "wrong", "slow": "silent"}
    names = [*behaviours, "throughput", "recovery", "goodput"]
    output = finish(kit("--rehearse", "--minutes=1", *names, **behaviours), 1)

    assert list(outcomes(tmp_path).values()) == ["timed out", *["failed"] * 3, *["passed"] * 3]
    found = results(tmp_path)
    assert not found["passed"]
    assert found["parts"]["scale"]["findings"][0]["value"] == "scale"
    assert found["parts"]["job"]["output"] == "It broke.\n"
    assert "##### job\nIt broke.\n" in (tmp_path / "kit-results.log").read_text()
    assert "[FAILED] Speed: saves" in output
    assert "These parts did not pass: scale, job, saves, slow." in output
    assert_nothing_is_left(tmp_path, processes=7)


def test_results_are_written_after_each_part_and_a_stop_still_ends_with_the_table(kit, tmp_path):
    process = kit("--rehearse", "job", "saves", "slow", saves="hang")
    wait_for((tmp_path / "saves.pid").exists, "the second part")
    assert outcomes(tmp_path) == {"job": "passed", "saves": "not run", "slow": "not run"}
    process.terminate()

    assert "These parts did not pass: saves, slow." in finish(process, 1)
    assert outcomes(tmp_path) == {"job": "passed", "saves": "stopped", "slow": "not run"}
    assert_nothing_is_left(tmp_path, processes=2)


def test_each_test_is_recorded_although_another_never_ends(kit, tmp_path):
    def tally():
        with suppress(StopIteration):
            return json.loads(next(tmp_path.glob("kit-*/tests.json")).read_text())["findings"][0]["value"]

    process = kit("--rehearse", "tests", "--pytest=-n 1")
    wait_for(lambda: process.poll() or tally() == "1 failed, 1 passed, 1 skipped, 1 unfinished", "the tests")
    process.terminate()
    output = finish(process, 1)

    tests = {name.split("::")[1]: each for name, each in results(tmp_path)["parts"]["tests"]["tests"].items()}
    assert tests["test_good"]["properties"] == {"peakBytes": 123}
    assert "assert (1 + 1) == 3" in tests["test_bad"]["error"]
    assert "needs two GPUs" in tests["test_skipped"]["reason"]
    assert "good: peakBytes 123" in output
    assert "[FAILED] endless: unfinished" in output


@pytest.mark.parametrize(("chosen", "status"), [("good or skipped", 0), ("skipped", 1)])
def test_the_tests_pass_only_if_one_ran(kit, chosen, status):
    finish(kit("--rehearse", "tests", f"--pytest=-n 1 -k '{chosen}'"), status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "torch sees no GPU here"),
        (["--rehearse", "sves"], "there is no part sves. Choose from: tests, job, saves"),
        (["--rehearse", "--model=."], "is not a folder with a config.json"),
        (["--rehearse", "--data=rows"], "rows is not a file"),
        (["--rehearse", "--output=out"], "name a file that ends in .json"),
        (["--rehearse", "--folder=/dev/null/x"], "Choose another --folder"),
    ],
)
def test_what_keeps_it_from_starting_is_named(kit, tmp_path, arguments, message):
    assert message in finish(kit(*arguments), 2)
    assert list(tmp_path.iterdir()) == []


def test_a_wheel_for_another_python_is_named(kit, tmp_path):
    pack.pack(tmp_path / "old.pyz", [wheel(tmp_path, "carried-1-cp39-cp39-any", "carried/a.py")], None)

    assert "carried is for 3.9. Pack it again" in finish(kit("--rehearse", bundle=tmp_path / "old.pyz"), 2)


def test_a_bundle_that_is_too_large_is_not_written(tmp_path):
    (data := tmp_path / "rows").write_bytes(random.Random(0).randbytes(3 * 10**6))

    with pytest.raises(SystemExit, match="must stay under 3 MB"):
        pack.pack(tmp_path / "kit.pyz", [], data, limit_bytes=3 * 10**6)
    assert list(tmp_path.iterdir()) == [data]


def test_parts_that_all_hang_each_get_time_and_end_by_the_deadline():
    chosen, left = [parts.Part(name, [], parts.SECONDS[name]) for name in parts.DEFAULT], 500
    for index in range(len(chosen)):
        limit = runner.time_limit(left, chosen[index:])
        assert limit > 0
        left -= limit

    assert left == pytest.approx(0)
    assert runner.time_limit(500, chosen) > chosen[0].seconds


def test_no_gpu_test_is_left_out(request):
    """It looks at what pytest has collected, which in `make test` is every test."""
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    files = parts.gpu_test_files(pack.ROOT)

    assert {str(path.relative_to(pack.ROOT)) for path in marked} <= set(files)
    assert {"tests/gpu/test_training.py", "tests/trainer/checkpoint/test_snapshot.py"} <= set(files)


def requirements(name):
    lines = (pack.ROOT / name).read_text().splitlines()
    found = (Requirement(line) for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(each.name): each for each in found}


def version(requirement):
    (only,) = requirement.specifier
    return Version(only.version)


def test_the_rehearsal_has_what_we_declare_and_the_oldest_torch_transformers_and_peft():
    project = tomllib.loads((pack.ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["trainer"], *extras["bench"], *extras["liger"]]
    declared = {canonicalize_name(each.name): each for each in map(Requirement, declared)}
    pinned = requirements("constraints.txt")
    there = requirements("kit/machine.txt") | {name: pinned[name] for name in requirements("kit/wheels.txt")}

    assert [name for name, each in declared.items() if version(there[name]) not in each.specifier] == []
    for name in ("torch", "transformers", "peft"):
        assert version(there[name]) == version(declared[name]), f"{name} is not rehearsed at its floor"
