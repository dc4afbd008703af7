"""Keeps a sweep's models as MLflow's logged models, which its UI lists and `runs:/RUN/NAME` resolves to."""

import tempfile
from pathlib import Path

from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.exceptions import MlflowException

from orchestrator.tracking.adapter import Refused
from orchestrator.tracking.mlflow.connection import Connection
from orchestrator.tracking.mlflow.limits import MAX_PARAM_LENGTH, legal_name, value_text
from orchestrator.tracking.mlflow.model_files import WEIGHTS_FOLDER, write_model_files
from orchestrator.tracking.models import ModelContent, TrackedModel

KEY_TAG = "sweep.weights"
UNKNOWN_ENDPOINT_STATUSES = (404, 405)  # a server before MLflow 3 answers so


class LoggedModels:
    """The models of one sweep in MLflow. The protocol `tracking.models.Models` describes the public methods."""

    def __init__(self, connection: Connection, uid: str, sweep_name: str) -> None:
        self._connection = connection
        self._uid = uid
        self._sweep_name = sweep_name

    def find(self) -> list[TrackedModel] | None:
        connection = self._connection
        query = f"tags.`sweep.uid` = '{self._uid}'"
        with connection.errors_as_refusals():
            try:
                found = list(connection.search("search_logged_models", [connection.experiment_id], query))
            except MlflowException as error:
                if error.get_http_status_code() in UNKNOWN_ENDPOINT_STATUSES:
                    return None
                raise
        found.sort(key=lambda model: model.creation_timestamp, reverse=True)
        return [_tracked(model) for model in found]

    def add(self, name: str, run_id: str, content: ModelContent) -> TrackedModel:
        connection = self._connection
        tags = {
            "sweep.uid": self._uid,
            "sweep.name": self._sweep_name,
            "sweep.trial": content.trial,
            KEY_TAG: content.key,
            "mlflow.source.name": "sweep",
        }
        params = {legal_name(key): value_text(key, value, MAX_PARAM_LENGTH) for key, value in content.params.items()}
        with connection.errors_as_refusals():
            model = connection.call("create_logged_model", connection.experiment_id, name, run_id, tags, params)
        with tempfile.TemporaryDirectory() as scratch:
            write_model_files(content, model.model_id, run_id, Path(scratch))
            connection.call_repository(model.artifact_location, "log_artifacts", scratch)
        connection.put_checkpoint(model.artifact_location, content.weights, WEIGHTS_FOLDER)
        with connection.errors_as_refusals():
            connection.call("log_outputs", run_id, [LoggedModelOutput(model.model_id, content.step)])
            return _tracked(connection.call("finalize_logged_model", model.model_id, LoggedModelStatus.READY))

    def remove_unless_registered(self, model: TrackedModel) -> None:
        connection = self._connection
        if self._is_registered(model):
            return
        try:
            connection.delete_all_artifacts(model.artifacts, owner_id=model.id)
        except Refused as error:  # deleting takes more rights than writing, and some servers never do it
            connection.send_news(undeleted=str(error)[:300])
        with connection.errors_as_refusals():
            connection.call("delete_logged_model", model.id)

    def _is_registered(self, model: TrackedModel) -> bool:
        """Tell whether a version in the registry may need a model's files, whoever has registered it and however."""
        connection = self._connection
        try:
            with connection.errors_as_refusals():
                for version in connection.search("search_model_versions", f"run_id = '{model.run_id}'"):
                    files = connection.call("get_model_version_download_uri", version.name, version.version)
                    if model.id in files or files.rstrip("/") == f"runs:/{model.run_id}/{model.name}":
                        return True
                return bool(connection.call("search_model_versions", f"source_path LIKE '%{model.id}%'", 1))
        except Refused:  # the registry cannot be read, so it is unknown
            return True


def _tracked(model: LoggedModel) -> TrackedModel:
    return TrackedModel(
        id=model.model_id,
        name=model.name,
        run_id=model.source_run_id,
        key=model.tags.get(KEY_TAG, "") if model.status == LoggedModelStatus.READY else "",
        artifacts=model.artifact_location,
    )
