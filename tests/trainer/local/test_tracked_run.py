"""A whole run of a gated hub model, with trackers, through a kill."""

import json
from pathlib import Path

import pytest

from tests.standins import Hub
from tests.trainer.tracking.leader import ISOLATED, as_float32, board_points, wandb_records


@pytest.mark.long
def test_a_gated_model_trains_through_a_kill_and_each_tracker_has_every_step_once(
    new_run, base_spec, tmp_path
):
    files = {path.name: path.read_bytes() for path in Path(base_spec["model"]["name"]).iterdir()}
    with Hub(files) as hub:
        hub.access = "gated"
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": Hub.TOKEN}
        run = new_run(
            nodes=1,
            model={"name": Hub.NAME, "tokenSecret": {"name": "hf"}},
            training={"epochs": 2},
            tracking={"wandb": {}},
            environment=ISOLATED | variables | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
        )
        gate = run.faults.add("gate", 0, step=8)
        run.start().reach(gate)
        run.committed(4)
        run.until(lambda: len(board_points(run.path / "tensorboard")) == 7, "TensorBoard had seven steps")
        asked = len(hub.requests)
        run.worker(0).kill()
        run.finish()

    assert (hub.downloads(), len(hub.requests)) == (sorted(files), asked)
    assert run.details("start", "step") == [0, 4]
    assert "In place of spec.model.tokenSecret, a local run uses HF_TOKEN or the hub login." in run.stderr
    written = [path.read_bytes() for path in run.path.rglob("*") if path.is_file()]
    assert not any(Hub.TOKEN.encode() in each for each in [*written, run.stderr.encode()])

    records = wandb_records(run.home)
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    for name in ("loss", "learningRate", "tokens", "evalLoss"):
        truth = [(line["step"], line[name]) for line in run.metrics() if name in line]
        assert board_points(run.path / "tensorboard", name) == [(s, as_float32(value)) for s, value in truth]
        assert [(row["_step"], row[name]) for row in rows if name in row] == truth
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    assert run.events("trackerFailed") == []
