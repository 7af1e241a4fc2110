"""The files of a claim, as a test reaches them."""

import shlex
import shutil
import tarfile
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tests.e2e.commands import run


def _open_to_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode |= 0o666
    return member


class Volume(ABC):
    """The files of one claim. Paths start at its root, and what is made here is writable by any UID."""

    @abstractmethod
    def _command(self, script: str) -> list[str]:
        """A command that runs `script` with `sh` in the volume's root."""

    def shell(self, script: str) -> str:
        """Run a POSIX shell script, which must succeed, and return its output."""
        return run(*self._command(f"set -e; umask 0\n{script}")).stdout

    def read(self, volume_path: str) -> str:
        """The text of a file. Raises ClusterError if there is none."""
        return self.shell(f"cat -- {shlex.quote(volume_path)}")

    def put(self, local_path: str | Path, volume_path: str) -> None:
        """Copy a file, or the files under a folder, so that `volume_path` is the copy."""
        source = Path(local_path)
        # Folders are left for tar to make: it would try to chmod one that it is given, whoever owns it.
        files = [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
        with tempfile.TemporaryFile() as archive:
            # Links are followed: a model in the Hugging Face cache consists of them.
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
                for file in files:
                    name = PurePosixPath(volume_path, file.relative_to(source))
                    tar.add(file, str(name), filter=_open_to_all)
            archive.seek(0)
            run(*self._command("umask 0; tar -x --touch --no-same-owner"), stdin=archive)

    def fetch(self, volume_path: str, local_path: str | Path) -> None:
        """Copy a file or folder, so that `local_path` is the copy."""
        source, target = PurePosixPath(volume_path), Path(local_path)
        name = source.name or "."
        with tempfile.TemporaryFile() as archive, tempfile.TemporaryDirectory() as unpacked:
            # Status 1 means that a file changed while it was read, as a running job's logs do.
            script = f"{shlex.join(['tar', '-c', '-C', str(source.parent), '--', name])} || [ $? = 1 ]"
            run(*self._command(script), stdout=archive)
            archive.seek(0)
            run("tar", "-x", "--no-same-owner", "-C", unpacked, stdin=archive)
            copy = Path(unpacked, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if copy.is_dir():
                shutil.copytree(copy, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy(copy, target)


class HostVolume(Volume):
    """A volume of the lab, which is a folder of this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _command(self, script: str) -> list[str]:
        return ["env", "--chdir", str(self.folder), "sh", "-c", script]


class PodVolume(Volume):
    """A volume that only pods can reach."""

    def __init__(self, exec_command: Callable[[], list[str]]) -> None:
        self._exec_command = exec_command

    def _command(self, script: str) -> list[str]:
        return [*self._exec_command(), "sh", "-c", script]


def claim_object(name: str, access_modes: Sequence[str], **fields: str) -> dict[str, Any]:
    spec = {"accessModes": list(access_modes), "resources": {"requests": {"storage": "1Gi"}}, **fields}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
