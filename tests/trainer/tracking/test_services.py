"""W&B against a stand-in, and MLflow on a local store, each through its real client in its own process."""

import json
import sys

import pytest

from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.agent import trackers
from tests.runs import merged
from tests.spec_cases import MINIMAL
from tests.standins import StandIn, Wandb
from tests.trainer.tracking.leader import board_points

pytestmark = pytest.mark.long

SAMPLES = [{"prompt": "a", "response": "b"}]
SECRET_TEMPLATE = {"spec": {"containers": [{"name": "trainer", "env": [{"name": "A", "value": "hunter2"}]}]}}


@pytest.fixture
def wandb(new_leader, monkeypatch):
    with Wandb() as server:
        for name, value in {"MODE": "online", "BASE_URL": server.url, "API_KEY": "k" * 40}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield server


def rows(server, name="loss"):
    parsed = [json.loads(row) for run in server.runs.values() for row in run["rows"]]
    return [(row["_step"], row[name]) for row in parsed if name in row]


def test_wandb_has_one_run_with_every_step_once(new_leader, wandb):
    tracking = {"wandb": {"project": "bots"}}
    first = new_leader(tracking, podTemplate=SECRET_TEMPLATE).start().train(1, 4)
    first.stop()
    (run,) = wandb.runs.values()
    assert (rows(wandb), run["exit"]) == ([(1, 1), (2, 1), (3, 1)], 255)
    assert "hunter2" not in run["config"]

    second = new_leader(tracking, training={"epochs": 7}).start(step=2).train(3, 6)
    second.until(lambda: second.events, "the run")
    second.start(step=6).train(6, 6, evalLoss=0.5, samples=SAMPLES).train(7, 8).finish()

    assert rows(wandb, "samples") == [(6, "Prompt: a\nResponse: b")]
    assert rows(wandb) == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 3), (7, 3), (8, 3)]
    assert rows(wandb, "evalLoss") == [(6, 0.5)]
    assert list(wandb.runs.values()) == [run]
    assert (run["displayName"], run["project"], run["exit"], second.trouble) == ("support-bot", "bots", 0, "")
    assert json.loads(run["config"])["training"]["value"]["epochs"] == 7
    assert "/team/bots/runs/" in second.events[0].message


def test_wandb_gets_the_last_steps_again_if_its_client_has_dropped_them(new_leader, wandb):
    wandb.refuses_rows = True
    leader = new_leader({"wandb": {}}).start().train(1, 3)
    leader.until(lambda: leader.events, "the run")

    leader.end()
    assert "has not confirmed step 3" in leader.until(lambda: leader.trouble, "the trouble")
    wandb.refuses_rows = False
    leader.finish()

    assert (rows(wandb), leader.trouble) == ([(1, 1), (2, 1), (3, 1)], "")


def test_wandb_without_a_key_names_the_field(new_leader, wandb, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    leader = new_leader({"wandb": {}}).start()

    assert "spec.tracking.wandb.keySecret" in leader.until(lambda: leader.trouble, "the trouble")


def test_mlflow_has_one_run_with_every_step_once_through_a_crash(new_leader, tmp_path):
    from mlflow import MlflowClient

    def points(name="loss"):
        return [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)]

    tracking = {"mlflow": {"uri": "mlruns", "experiment": "bots"}}
    first = new_leader(tracking, training={"epochs": 2}, podTemplate=SECRET_TEMPLATE).start().train(1, 4)
    first.until(lambda: first.events, "the run")
    client = MlflowClient((tmp_path / "mlruns").as_uri())
    experiments = [client.get_experiment_by_name("bots").experiment_id]
    (run,) = client.search_runs(experiments)
    first.until(lambda: len(points()) == 4, "four steps")
    first.processes()[0].kill()
    assert "Its process ended with status -9" in first.until(lambda: first.trouble, "the trouble")
    first.start(step=2).train(3, 250).until(lambda: len(points()) == 250, "it to catch up")
    first.until(lambda: not first.trouble, "the trouble to end")
    first.stop()
    assert client.get_run(run.info.run_id).info.status == "KILLED"

    second = new_leader(tracking, training={"epochs": 7}).start(step=250)
    second.train(250, 250, evalLoss=0.5).train(251, 251).finish()

    (run,) = client.search_runs(experiments)
    assert points() == [(step, 1 if step <= 4 else 2 if step <= 250 else 3) for step in range(1, 252)]
    assert points("evalLoss") == [(250, 0.5)]
    assert (run.info.run_name, run.info.status) == ("support-bot", "FINISHED")
    assert (run.data.params["training.epochs"], run.data.tags["now.training.epochs"]) == ("2", "7")
    assert "hunter2" not in str(run.data.params)


class Echo(StandIn):
    def answer(self, request):
        request.reply(f"{request.headers['Authorization']} is wrong; so is s3cret-token", 401)


def test_a_servers_refusal_is_shown_without_the_credentials(new_leader, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "s3cret-token")
    with Echo() as server:
        leader = new_leader({"mlflow": {"uri": server.url, "username": "me"}}).start()
        leader.until(lambda: leader.trouble, "the trouble")

    assert "Basic *** is wrong; so is ***" in leader.trouble
    assert leader.events[0].message == leader.trouble


def test_a_hung_tracker_is_replaced_and_holds_up_no_end(new_leader, monkeypatch, tmp_path):
    (tmp_path / "mlflow.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{':'.join(sys.path)}")
    for name in ("SILENCE_SECONDS", "FIRST_PAUSE_SECONDS"):
        monkeypatch.setattr(trackers, name, 0.3)
    leader = new_leader({"mlflow": {"uri": "mlruns"}}).start().train(1, 2)
    assert "It did not answer for 0.3 s" in leader.until(lambda: leader.trouble, "the trouble")
    monkeypatch.setattr(trackers, "SILENCE_SECONDS", 1e6)
    monkeypatch.setattr(trackers, "FINISH_SECONDS", 0.3)
    leader.until(lambda: len(board_points(leader.folder.tensorboard)) == 2, "TensorBoard to go on")

    leader.finish()

    assert "MLflow gets no metrics" in leader.trouble
    assert "had not caught up" in leader.trouble
    leader.until(lambda: not leader.processes(), "its process to be killed")


def test_a_missing_package_is_said_before_training(new_leader, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)

    leader = new_leader({"wandb": {}}).claim()

    assert "Install steadytune with the [wandb] extra." in leader.trouble
    assert [event.type for event in leader.events] == ["trackerFailed"]


def test_a_password_in_the_address_is_refused_without_repeating_it():
    with pytest.raises(BadInput, match=r"spec\.tracking\.mlflow: uri must hold no password") as refusal:
        parse_spec(merged(MINIMAL, {"tracking": {"mlflow": {"uri": "https://me:hunter2@localhost"}}}))

    assert "hunter2" not in str(refusal.value)
