"""Unpacks the bundle into one folder for PYTHONPATH. Nothing is installed on the machine."""

import importlib.metadata
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

_PYTHON = f"3.{sys.version_info.minor}"


def unpack(bundle: Path, site: Path) -> None:
    """A wheel is left out if the machine has that very version, as the trainer image has for most."""
    with zipfile.ZipFile(bundle) as archive:
        wheels = {name.split("/")[1] for name in archive.namelist() if name.startswith("wheels/")}
        lacking = {wheel for wheel in wheels if not _is_installed(wheel)}
        for wheel in sorted(lacking):
            _check_python(wheel)
        for member in archive.infolist():
            if member.filename.startswith("wheels/"):
                _, wheel, member.filename = member.filename.split("/", 2)
                if wheel not in lacking:
                    continue
            archive.extract(member, site)
    (command := site / "bin/steadytune").parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m steadytune_trainer "$@"\n')
    command.chmod(0o755)


def _is_installed(wheel: str) -> bool:
    name, version, *_ = wheel.split("-")
    return any(each.version == version for each in importlib.metadata.distributions(name=name))


def _check_python(wheel: str) -> None:
    name, *_, abi, _ = wheel.split("-")
    if (built := re.fullmatch(r"cp3(\d+)", abi)) and f"3.{built[1]}" != _PYTHON:
        raise SystemExit(
            f"This machine has Python {_PYTHON}, and the bundle's {name} is for 3.{built[1]}. "
            f"Pack it again with: make kit ARGS='--python {_PYTHON}'"
        )


def environment(site: Path) -> dict[str, str]:
    """For the programs that use what is unpacked."""
    defaults = {
        # The machine's packages may be read-only and not compiled, and every worker imports them.
        "PYTHONPYCACHEPREFIX": str(site.with_name("bytecode")),
        # Without a network, the host's name may have no address.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "STEADYTUNE_TEST_COMMAND": str(site / "bin/steadytune"),
    }
    return defaults | dict(os.environ) | settings
