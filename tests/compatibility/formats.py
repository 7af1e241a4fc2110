"""The formats that users may have stored, and the code of the commits that wrote them."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
RELEASED = "9657776"
"""The last release, which users upgrade from."""
COMMITS = {"format-1": "ab890d9", "release-2": RELEASED}
"""By the name of the folder here that holds the commit's runs."""
RUNS = [(folder, job.stem) for folder in COMMITS for job in sorted((HERE / folder).glob("*.yaml"))]


def check_out(commit, folder):
    """Unpacks a commit. Returns the variables with which Python imports that code rather than today's."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", commit], stdout=subprocess.PIPE, check=True)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    roots = ("tests/injected", ".", "operator", "trainer_image")
    variables = {"PYTHONPATH": os.pathsep.join(str(folder / root) for root in roots)}
    for package in ("steadytune", "steadytune_operator", "steadytune_trainer"):
        command = [sys.executable, "-P", "-c", f"import {package}; print({package}.__file__)"]
        found = subprocess.check_output(command, env=os.environ | variables, text=True)
        assert Path(found).is_relative_to(folder), f"{package} is imported from {found}"
    return variables


def spec_of(stored, recipe):
    return yaml.safe_load((stored / f"{recipe}.yaml").read_text())["spec"]
