"""The local faults on a real network file system: GlusterFS, with its default client caches.

Each node has a client mount of its own, and so does the driver. It needs root and Debian's glusterfs-server.
"""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.chaos.campaign import MOST_NODES, build_inputs
from tests.chaos.local import LocalTarget, spec_of
from tests.runs import Run, wait_for

ADDRESS, VOLUME = "192.0.2.1", "chaos"
_ISOLATED = "STEADYTUNE_TEST_ISOLATED"


def isolate():
    """Runs this command anew in namespaces of its own. The server and its mounts end with them."""
    if os.geteuid() or not shutil.which("glusterd"):
        raise SystemExit("--gluster needs root and glusterd: apt-get install glusterfs-server")
    if _ISOLATED not in os.environ:
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The shell stays as the first process, which reaps the orphans.
        command = ["bash", "-c", '"$@"; exit $?', "chaos", *sys.orig_argv]
        os.execvpe("unshare", [*unshare, *command], os.environ | {_ISOLATED: "1"})


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def _serve(home):
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
    for folder in ("/var/lib/glusterd", "/var/log/glusterfs", "/run"):
        _run("mount", "-t", "tmpfs", "none", folder)
    _run("glusterd")
    _run("gluster", "volume", "create", VOLUME, f"{ADDRESS}:{home / 'brick'}", "force")
    _run("gluster", "volume", "start", VOLUME)
    for name in ("driver", *range(MOST_NODES)):
        (mount := home / "mounts" / str(name)).mkdir(parents=True)
        _run("glusterfs", f"--volfile-server={ADDRESS}", f"--volfile-id={VOLUME}", mount)
        wait_for(mount.is_mount, "a client")


class GlusterTarget(LocalTarget):
    @staticmethod
    def factory(home):
        inputs, numbers = build_inputs(home / "inputs"), itertools.count()
        _serve(home)

        @contextmanager
        def open_target(*parts):
            name = str(next(numbers))
            mount = SimpleNamespace(path=home / "mounts/driver" / name, backing=home / "brick" / name)
            variables = {"STEADYTUNE_TEST_MOUNTS": str(home / "mounts")}
            run = Run(home / name, spec_of(inputs, parts), environment=variables, mount=mount)
            try:
                yield GlusterTarget(run)
            finally:
                run.kill()

        return open_target
