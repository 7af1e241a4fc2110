import os

import pytest

from steadytune_trainer.agent import trackers
from tests.runs import PATIENCE_SECONDS
from tests.trainer.tracking.leader import ISOLATED, Leader


@pytest.fixture
def new_leader(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in (ISOLATED | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    for name in ("CLOSE_SECONDS", "FINISH_SECONDS"):  # So that a busy machine changes no result.
        monkeypatch.setattr(trackers, name, PATIENCE_SECONDS)
    leaders = []

    def make(tracking=None, folder=tmp_path / "support-bot", **changes):
        leaders.append(Leader(tmp_path, folder, {"tracking": tracking or {}, **changes}))
        return leaders[-1]

    yield make
    for leader in leaders:
        leader.die()
