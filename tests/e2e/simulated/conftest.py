"""Nothing here needs the lab to be up. The package shares one API server and one operator."""

from contextlib import closing
from functools import partial

import pytest

from tests.e2e.simulated import control_plane
from tests.e2e.simulated.jobs import Job
from tests.e2e.simulated.nodes import Nodes


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    if not control_plane.is_installed():
        pytest.skip(control_plane.MISSING)
    with control_plane.open_control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture(scope="package")
def nodes(plane):
    with Nodes(plane) as nodes:
        yield nodes


@pytest.fixture(scope="package")
def operator(plane):
    with closing(control_plane.Operator(plane).start()) as operator:
        yield operator


@pytest.fixture
def namespace(plane, operator):
    name, logged = plane.namespace(), operator.log.stat().st_size
    yield name
    plane.call("DELETE", f"/apis/steadytune.dev/v1alpha1/namespaces/{name}/finetunejobs")
    print(operator.log.read_bytes()[logged:].decode())


@pytest.fixture
def new_job(plane, nodes, namespace):
    return partial(Job, plane, nodes, namespace)
