import pytest

from tests.hub.pods import NEEDED, OTHERS, Pods
from tests.standins import Hub


@pytest.fixture
def hub():
    with Hub(NEEDED | OTHERS) as hub:
        yield hub
        hub.flowing.set()


@pytest.fixture
def pods(hub, tmp_path):
    yield (pods := Pods(hub, tmp_path))
    for process in pods.started:
        process.kill()
        process.wait()
