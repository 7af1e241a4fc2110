"""Opens the cluster that STEADYTUNE_E2E_CONTEXT names, or else the lab.

The current kubectl context is never used. `lab/README.md` lists the settings.
"""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.e2e.cluster import (
    E2E_LABEL,
    LAB_SCRIPTS,
    SYSTEM_NAMESPACE,
    Cluster,
)
from tests.e2e.commands import ClusterError, run
from tests.e2e.lab_cluster import Lab
from tests.e2e.named_cluster import NamedCluster


def _announce(step: str) -> None:
    print(f"cluster: {step}", file=sys.stderr, flush=True)


@contextmanager
def open_cluster() -> Iterator[Cluster]:
    """A cluster that runs the operator. With STEADYTUNE_E2E_KEEP=1 it stays, and the next call reuses it."""
    keep = os.environ.get("STEADYTUNE_E2E_KEEP") == "1"
    context = os.environ.get("STEADYTUNE_E2E_CONTEXT")
    with _open_named(context, keep) if context else _open_lab(keep) as cluster:
        yield cluster


@contextmanager
def _open_named(context: str, keep: bool) -> Iterator[Cluster]:
    variables = ("STEADYTUNE_E2E_OPERATOR_IMAGE", "STEADYTUNE_E2E_TRAINER_IMAGE")
    operator_image, trainer_image = (os.environ.get(name) for name in variables)
    if not operator_image or not trainer_image:
        raise ClusterError(f"set {' and '.join(variables)} to images that the cluster {context} can run")
    if missing := [program for program in ("kubectl", "helm") if not shutil.which(program)]:
        raise ClusterError(f"testing on {context} needs {' and '.join(missing)} on PATH")

    cluster = NamedCluster(
        context, operator_image, trainer_image, os.environ.get("STEADYTUNE_E2E_STORAGE_CLASS")
    )
    cluster.kubectl("version", "--request-timeout=30s")
    with ExitStack() as cleanup:
        if not keep:
            cleanup.callback(cluster.uninstall)
        _announce(f"installing the chart on {context}")
        cluster.install()
        yield cluster


@contextmanager
def _open_lab(keep: bool) -> Iterator[Cluster]:
    home = Path(run("bash", "-c", '. "$0" && printf %s "$LAB"', LAB_SCRIPTS / "env.sh").stdout)
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock, ExitStack() as cleanup:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClusterError(f"another process is using the lab in {home}; wait until it ends") from None

        _announce("installing what the lab lacks")
        run(LAB_SCRIPTS / "install.sh")
        _announce("building the images (minutes the first time)")
        images = [
            run(LAB_SCRIPTS / "image.sh", "build", name).stdout.strip() for name in ("operator", "trainer")
        ]

        if not keep:
            cleanup.callback(run, LAB_SCRIPTS / "down.sh")
        _announce("starting the nodes")
        run(LAB_SCRIPTS / "up.sh")
        _announce("loading the images")
        for image in images:
            run(LAB_SCRIPTS / "image.sh", "load", image)

        _announce("installing the chart")
        lab = Lab(home, *images)
        # A run that was killed leaves its jobs behind, and they would take the processors from this one.
        leftovers = f"--selector={E2E_LABEL},kubernetes.io/metadata.name!={SYSTEM_NAMESPACE}"
        lab.kubectl("delete", "namespaces", leftovers, "--wait=false")
        pin = rf"--set=operator.nodeSelector.kubernetes\.io/hostname={lab.operator_node}"
        # Forced, because such a run may also have left the operator scaled down.
        lab.install(pin, "--force-conflicts")
        yield lab
