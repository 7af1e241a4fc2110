"""Fixtures of the cluster tests. Nothing starts until a test asks for `cluster`."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.e2e.cluster import SYSTEM_NAMESPACE, Cluster, Workspace
from tests.e2e.commands import ClusterError
from tests.e2e.jobs import Job, build_inputs
from tests.e2e.opening import open_cluster
from tests.runs import Folder


# First, so that `-m` sees the marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.e2e)
            # The time to build images and start the cluster is not the first test's to answer for.
            own = item.get_closest_marker("timeout")
            seconds = own.args[0] if own else float(config.getini("timeout"))
            item.add_marker(pytest.mark.timeout(seconds, func_only=True), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and report.when != "teardown" and "cluster" in fixtures:
        namespace = fixtures["workspace"].namespace if "workspace" in fixtures else SYSTEM_NAMESPACE
        report.sections.append(("cluster", fixtures["cluster"].diagnostics(namespace)))
    return report


@pytest.fixture(scope="session")
def cluster(pytestconfig: pytest.Config) -> Iterator[Cluster]:
    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    with ExitStack() as stack:
        try:
            # Shows the steps of a start that can take minutes.
            with capture.global_and_fixture_disabled():
                print()
                opened = stack.enter_context(open_cluster())
        except ClusterError as error:
            pytest.exit(str(error), returncode=1)
        yield opened


@pytest.fixture
def workspace(cluster: Cluster) -> Iterator[Workspace]:
    with cluster.workspace() as workspace:
        yield workspace


@pytest.fixture(scope="session")
def inputs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def new_job(cluster: Cluster, workspace: Workspace, inputs: Path) -> Callable[..., Job]:
    workspace.put(inputs, ".")
    return partial(Job, cluster, workspace)


@pytest.fixture(scope="session")
def undisturbed(cluster: Cluster, inputs: Path, tmp_path_factory: pytest.TempPathFactory) -> Folder:
    with cluster.workspace() as workspace:
        workspace.put(inputs, ".")
        job = Job(cluster, workspace).apply()
        job.phase("Succeeded")
        return job.fetch(tmp_path_factory.mktemp("undisturbed"))
