import pytest

from tests.standins import Hub
from tests.trainer.hub.pods import NEEDED, OTHERS, Pods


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
