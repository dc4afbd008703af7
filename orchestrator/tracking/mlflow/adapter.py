"""Defines the Adapter for MLflow: its experiment, runs, tags and artifacts."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlflow.entities import Experiment, Metric, Run, ViewType

from orchestrator.tracking.adapter import (
    DESCRIPTION_TAG,
    PARENT_KEY,
    RUN_NAME_TAG,
    Job,
    Point,
    SendNews,
    Status,
    SyncNote,
    Tags,
    TrackedRun,
)
from orchestrator.tracking.mlflow import moving, table
from orchestrator.tracking.mlflow.connection import Connection, local_artifacts
from orchestrator.tracking.mlflow.limits import MAX_PARAM_LENGTH, MAX_TAG_LENGTH, legal_name, value_text
from orchestrator.tracking.mlflow.logged_models import LoggedModels
from orchestrator.tracking.mlflow.sinks import ClientSink, SqliteSink
from orchestrator.tracking.mlflow.target import Target
from orchestrator.tracking.points import to_milliseconds

RUNS_PER_PAGE = 1000
MLFLOW_NAMES_OF_TAGS = {
    "sweep.git": "mlflow.source.git.commit",
    "sweep.git_dirty": "mlflow.source.git.dirty",
    RUN_NAME_TAG: "mlflow.runName",
    DESCRIPTION_TAG: "mlflow.note.content",
}


class MlflowAdapter:
    """Writes a sweep to MLflow as a parent run with a child run for each trial.

    The note of what a child run holds is kept in its tag `sweep.synced`. The protocol `tracking.adapter.Adapter`
    describes the public methods.
    """

    name = "mlflow"
    keeps_files = True

    # `open` sets these.
    _uid: str
    _sink: ClientSink | SqliteSink
    _parent: TrackedRun

    def __init__(self, job: Job, send_news: SendNews) -> None:
        self._job = job
        self._send_news = send_news
        self._target = Target(job.uri)
        self.connection = Connection(self._target, send_news)
        self._user_tags = {legal_name(name): value[:MAX_TAG_LENGTH] for name, value in job.tags.items()}
        self._steps_at_open: dict[str, dict[str, int]] = {}  # by the run's id, the last step of each metric
        self._table_page: str | None = None
        moving.repair_addresses(self._target)

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        experiment = self._open_experiment()
        self._sink = self._fastest_sink(experiment)
        self.connection.experiment_id = experiment.experiment_id
        self._uid = uid
        runs: dict[str, TrackedRun] = {}
        for run in self._search_runs(ViewType.ACTIVE_ONLY):
            key, note = _key_and_note(run.data.tags)
            runs[key] = TrackedRun(id=run.info.run_id, artifacts=run.info.artifact_uri, synced=note)
            self._steps_at_open[run.info.run_id] = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        if PARENT_KEY not in runs:
            runs[PARENT_KEY] = self.create(PARENT_KEY, started, self._job.name)
        self._parent = runs[PARENT_KEY]
        return runs

    def _open_experiment(self) -> Experiment:
        """Return the job's experiment. It is made if it does not exist, and restored if it was deleted."""
        name = self._target.experiment(self._job.experiment)
        experiment = self.connection.call("get_experiment_by_name", name)
        if not experiment:
            tags = {"mlflow.experimentKind": "custom_model_development"}  # the UI then opens on runs, not on traces
            experiment_id = self.connection.call("create_experiment", name, self._target.artifacts, tags)
            return self.connection.call("get_experiment", experiment_id)
        if experiment.lifecycle_stage != "active":
            self.connection.call("restore_experiment", experiment.experiment_id)
        return experiment

    def _fastest_sink(self, experiment: Experiment) -> ClientSink | SqliteSink:
        """Return a sink that writes straight into a SQLite database with known tables, or else one using the client."""
        if self._target.database:
            sink = SqliteSink(self._target.database, experiment, on_progress=self._send_news)
            if sink.knows_schema():
                return sink
        return ClientSink(self.connection.call, experiment)

    def _search_runs(self, view_type: int) -> Iterator[Run]:
        """Yield the runs of the open sweep: the active ones or all, as MLflow's `view_type` says."""
        query = f"tags.`sweep.uid` = '{self._uid}'"
        experiment_ids = [self.connection.experiment_id]
        return self.connection.search("search_runs", experiment_ids, query, view_type, RUNS_PER_PAGE)

    def last_step(self, run: TrackedRun, metric: str) -> int:
        return self._steps_at_open.get(run.id, {}).get(legal_name(metric), -1)

    def create(self, key: str, started: float, name: str) -> TrackedRun:
        trial_id, _, refreshes = key.partition(".")
        tags = dict(self._user_tags)
        if trial_id:
            tags |= {"sweep.trial": trial_id, "mlflow.parentRunId": self._parent.id}
        if refreshes:
            tags["sweep.refresh"] = refreshes
        tags |= {"sweep.uid": self._uid, "sweep.name": self._job.name, "mlflow.source.name": "sweep"}
        with self.connection.errors_as_refusals():
            run_id, artifacts = self._sink.create(name, to_milliseconds(started), tags)
        return TrackedRun(id=run_id, artifacts=artifacts)

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, object], tags: Tags) -> None:
        extra_tags = self._user_tags if run is self._parent else {"sweep.synced": json.dumps(run.synced)}
        tag_texts = {
            MLFLOW_NAMES_OF_TAGS.get(key, key): value_text(key, value, MAX_TAG_LENGTH)
            for key, value in {**tags, **extra_tags}.items()
            if value is not None
        }
        metrics = [Metric(legal_name(point.key), point.value, point.time, point.step) for point in points]
        with self.connection.errors_as_refusals():
            param_texts = {legal_name(key): value_text(key, value, MAX_PARAM_LENGTH) for key, value in params.items()}
            self._sink.write(run.id, metrics, param_texts, tag_texts)

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        with self.connection.errors_as_refusals():
            self._sink.set_status(run.id, status, to_milliseconds(when))

    def discard(self, run: TrackedRun) -> None:
        self._sink.flush()
        with self.connection.errors_as_refusals():
            self.connection.call("delete_run", run.id)

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        view = table.saved_view(
            self._uid,
            params=[legal_name(axis) for axis in axes],
            metrics=[legal_name(metric) for metric in metrics],
            ascending=ascending,
        )
        with self.connection.errors_as_refusals():
            self.connection.call("set_experiment_tag", self.connection.experiment_id, table.view_tag(self._uid), view)
        self._table_page = table.page_path(self.connection.experiment_id, self._uid)
        self._send_news(page=self._table_page)

    def erase(self) -> None:
        models = self.models()
        for model in models.find() or ():
            models.remove_unless_registered(model)
        run_infos = [run.info for run in self._search_runs(ViewType.ALL)]
        for info in run_infos:  # a server only marks a run as deleted, so the files are removed first
            self.connection.delete_all_artifacts(info.artifact_uri, owner_id=info.run_id)
        if isinstance(self._sink, SqliteSink):
            self._sink.erase([info.run_id for info in run_infos], table.view_tag(self._uid))
            return
        for info in run_infos:
            if info.lifecycle_stage == "active":
                self.connection.call("delete_run", info.run_id)

    def models(self) -> LoggedModels:
        self._sink.flush()  # a model's run must exist
        return LoggedModels(self.connection, self._uid, self._job.name)

    def flush(self) -> None:
        self._sink.flush()

    def close(self) -> None:
        """Do nothing, since MLflow has everything after each `flush`."""

    def location(self) -> dict[str, str]:
        location = {
            "uri": self._target.shown,
            "experiment": self.connection.experiment_id,
            "experiment_name": self._job.experiment,
        }
        if self._table_page:
            location["page"] = self._table_page
        return location

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        if checkpoint:
            self.connection.put_checkpoint(run.artifacts, source, checkpoint)
        elif source.is_dir():
            self.connection.call_repository(run.artifacts, "log_artifacts", str(source), source.name)
        else:
            self.connection.call_repository(run.artifacts, "log_artifact", str(source))

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        data = text.encode(errors="replace")
        folder = local_artifacts(run.artifacts)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)  # a copy of the store may share the file
            (folder / name).write_bytes(data)
            return
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, name)
            file.write_bytes(data)
            self.put(run, file)

    def delete(self, run: TrackedRun, path: str) -> None:
        folder = local_artifacts(run.artifacts)
        if folder:  # MLflow would decode a % in the path twice, and delete elsewhere
            shutil.rmtree(folder / path, ignore_errors=True)
        else:
            self.connection.call_repository(run.artifacts, "delete_artifacts", path)


def _key_and_note(tags: Mapping[str, str]) -> tuple[str, SyncNote]:
    """Return a run's key and its note, from its tags in MLflow."""
    key = ".".join(tags[name] for name in ("sweep.trial", "sweep.refresh") if name in tags)
    if key == PARENT_KEY:
        return key, {"store": tags.get("sweep.store"), "host": tags.get("sweep.host")}
    return key, json.loads(tags.get("sweep.synced", "{}"))
