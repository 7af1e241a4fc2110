"""The run in MLflow. Its server chooses run ids, so ours is a tag to find it by."""

import os

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from steadytune.errors import BadInput
from steadytune.records import flatten
from steadytune.store.logs import Line
from steadytune_trainer.tracking.feed import samples, unseen
from steadytune_trainer.tracking.protocol import RunEnding, TrackerOrder

ID_TAG = "steadytune.run"
TAG_CHARACTERS = 5000
_STATUS = {RunEnding.FINISHED: "FINISHED", RunEnding.STOPPED: "KILLED", RunEnding.FAILED: "FAILED"}


class MlflowRun:
    def __init__(self, order: TrackerOrder) -> None:
        settings = order.spec.tracking.mlflow
        assert settings
        uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            raise BadInput("Set spec.tracking.mlflow.uri, or MLFLOW_TRACKING_URI.")
        if ":" not in uri and uri != "databricks":
            uri = (order.root / uri).as_uri()
        if settings.username:
            os.environ["MLFLOW_TRACKING_USERNAME"] = settings.username
        self._client = client = MlflowClient(uri)

        known = client.get_experiment_by_name(settings.experiment)
        experiment = known.experiment_id if known else client.create_experiment(settings.experiment)
        ours, name = order.run_id(), settings.name or order.default_name
        found = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{ours}'", order_by=["start_time"])
        run = found[0] if found else client.create_run(experiment, tags={ID_TAG: ours}, run_name=name)
        self._id: str = run.info.run_id
        self.where = f"{self._id} in the experiment {settings.experiment}"
        client.update_run(self._id, "RUNNING", settings.name)
        config = {key: str(value) for key, value in flatten(order.config())}
        self._describe(config, run.data.params, run.data.tags)
        self._last_steps = {
            key: max(point.step for point in client.get_metric_history(self._id, key))
            for key in run.data.metrics
        }

    def _describe(self, config: dict[str, str], params: dict[str, str], tags: dict[str, str]) -> None:
        """A parameter cannot be changed, so an edited setting's present value goes in a tag."""
        now = {key: config.get(key, "unset") for key in params}
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in config.items() if key not in params],
            tags=[
                RunTag(f"now.{key}", value)
                for key, value in now.items()
                if value != tags.get(f"now.{key}", params[key])
            ],
            synchronous=True,
        )

    def send(self, lines: list[Line]) -> None:
        metrics = [
            Metric(key, value, round(line["time"] * 1000), line["step"])
            for line, new in unseen(lines, self._last_steps)
            for key, value in new.items()
        ]
        # An artifact would need a store that this pod may have no access to.
        tags = [RunTag("samples", text[:TAG_CHARACTERS]) for text in filter(None, map(samples, lines))]
        self._client.log_batch(self._id, metrics, tags=tags[-1:], synchronous=True)

    def end(self, ending: RunEnding) -> None:
        self._client.set_terminated(self._id, _STATUS[ending])
