"""What the tests that train share."""

import fcntl
import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="try every architecture on every layout")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a thing in a folder once, for all of pytest's worker processes."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "once"
    shared.mkdir(exist_ok=True)

    def build(name, work):
        with (shared / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / f"{name}.done").exists():
                (shared / name).mkdir()
                work(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return build
