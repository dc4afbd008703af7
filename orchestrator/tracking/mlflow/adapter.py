"""Defines the Adapter for MLflow: its experiment, runs, tags and artifacts."""

import contextlib
import json
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment, Metric, Run, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.core.permissions import follow_umask
from orchestrator.tracking.adapter import (
    PARENT_KEY,
    RUN_NAME_TAG,
    Job,
    Point,
    Refused,
    SendNews,
    Status,
    SyncNote,
    Tags,
    TrackedRun,
)
from orchestrator.tracking.mlflow import moving, table
from orchestrator.tracking.mlflow.limits import MAX_PARAM_LENGTH, MAX_TAG_LENGTH, legal_name, value_text
from orchestrator.tracking.mlflow.sinks import ClientSink, SqliteSink, open_client
from orchestrator.tracking.mlflow.target import Target
from orchestrator.tracking.points import to_milliseconds

QUICK_CALL_SECONDS = 0.5
RUNS_PER_PAGE = 1000
MLFLOW_NAMES_OF_TAGS = {"sweep.git": "mlflow.source.git.commit", RUN_NAME_TAG: "mlflow.runName"}


class MlflowAdapter:
    """Writes a sweep to MLflow as a parent run with a child run for each trial.

    The note of what a child run holds is kept in its tag `sweep.synced`. The protocol `tracking.adapter.Adapter`
    describes the public methods.
    """

    name = "mlflow"
    keeps_files = True

    # `open` sets these.
    _uid: str
    _experiment_id: str
    _sink: ClientSink | SqliteSink
    _parent: TrackedRun

    def __init__(self, job: Job, send_news: SendNews) -> None:
        self._job = job
        self._send_news = send_news
        self._target = Target(job.uri)
        self.client = open_client(self._target)
        self._user_tags = {legal_name(name): value[:MAX_TAG_LENGTH] for name, value in job.tags.items()}
        self._steps_at_open: dict[str, dict[str, int]] = {}  # by the run's id, the last step of each metric
        self._table_page: str | None = None
        moving.repair_addresses(self._target)

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        experiment = self._open_experiment()
        self._sink = self._fastest_sink(experiment)
        self._experiment_id = experiment.experiment_id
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
        experiment = self._call_client("get_experiment_by_name", name)
        if not experiment:
            tags = {"mlflow.experimentKind": "custom_model_development"}  # the UI then opens on runs, not on traces
            experiment_id = self._call_client("create_experiment", name, self._target.artifacts, tags)
            return self._call_client("get_experiment", experiment_id)
        if experiment.lifecycle_stage != "active":
            self._call_client("restore_experiment", experiment.experiment_id)
        return experiment

    def _fastest_sink(self, experiment: Experiment) -> ClientSink | SqliteSink:
        """Return a sink that writes straight into a SQLite database with known tables, or else one using the client."""
        if self._target.database:
            sink = SqliteSink(self._target.database, experiment, on_progress=self._send_news)
            if sink.knows_schema():
                return sink
        return ClientSink(self._call_client, experiment)

    def _search_runs(self, view_type: int) -> Iterator[Run]:
        """Yield the runs of the open sweep: the active ones or all, as MLflow's `view_type` says."""
        query = f"tags.`sweep.uid` = '{self._uid}'"
        page_token = None
        while True:
            page = self._call_client(
                "search_runs", [self._experiment_id], query, view_type, RUNS_PER_PAGE, page_token=page_token
            )
            yield from page
            page_token = page.token
            if not page_token:
                return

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
        with self._errors_as_refusals():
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
        with self._errors_as_refusals():
            param_texts = {legal_name(key): value_text(key, value, MAX_PARAM_LENGTH) for key, value in params.items()}
            self._sink.write(run.id, metrics, param_texts, tag_texts)

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        with self._errors_as_refusals():
            self._sink.set_status(run.id, status, to_milliseconds(when))

    def discard(self, run: TrackedRun) -> None:
        self._sink.flush()
        with self._errors_as_refusals():
            self._call_client("delete_run", run.id)

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        view = table.saved_view(
            self._uid,
            params=[legal_name(axis) for axis in axes],
            metrics=[legal_name(metric) for metric in metrics],
            ascending=ascending,
        )
        with self._errors_as_refusals():
            self._call_client("set_experiment_tag", self._experiment_id, table.view_tag(self._uid), view)
        self._table_page = table.page_path(self._experiment_id, self._uid)

    def erase(self) -> None:
        self._sink.flush()
        run_infos = [run.info for run in self._search_runs(ViewType.ALL)]
        for info in run_infos:  # a server only marks a run as deleted, so the files are removed first
            self._delete_all_artifacts(TrackedRun(id=info.run_id, artifacts=info.artifact_uri))
        if isinstance(self._sink, SqliteSink):
            self._sink.erase([info.run_id for info in run_infos], table.view_tag(self._uid))
            return
        for info in run_infos:
            if info.lifecycle_stage == "active":
                self._call_client("delete_run", info.run_id)

    def _delete_all_artifacts(self, run: TrackedRun) -> None:
        """Delete a run's artifacts. On this machine, the folder that MLflow has made around them goes too."""
        folder = _local_artifacts(run)
        if folder:
            run_folder = folder.parent if folder.parent.name == run.id else folder
            shutil.rmtree(run_folder, ignore_errors=True)
        else:
            self._call_artifact_repository(run, "delete_artifacts")

    def flush(self) -> None:
        self._sink.flush()

    def close(self) -> None:
        """Do nothing, since MLflow has everything after each `flush`."""

    def location(self) -> dict[str, str]:
        location = {
            "uri": self._target.shown,
            "experiment": self._experiment_id,
            "experiment_name": self._job.experiment,
        }
        if self._table_page:
            location["page"] = self._table_page
        return location

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        folder = _local_artifacts(run)
        if checkpoint and folder:
            shutil.rmtree(folder / checkpoint, ignore_errors=True)
            shutil.copytree(source, folder / checkpoint, copy_function=moving.link_or_copy)
            follow_umask(folder / checkpoint)  # the source may be a temporary folder, which only its owner can open
        elif checkpoint or source.is_dir():
            self._call_artifact_repository(run, "log_artifacts", str(source), checkpoint or source.name)
        else:
            self._call_artifact_repository(run, "log_artifact", str(source))

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        data = text.encode(errors="replace")
        folder = _local_artifacts(run)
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
        folder = _local_artifacts(run)
        if folder:  # MLflow would decode a % in the path twice, and delete elsewhere
            shutil.rmtree(folder / path, ignore_errors=True)
        else:
            self._call_artifact_repository(run, "delete_artifacts", path)

    def _call_client(self, method: str, *args: object, **kwargs: object) -> Any:
        """Call the named method of MlflowClient, and tell the driver whether the answer came quickly."""
        with self._timed():
            return getattr(self.client, method)(*args, **kwargs)

    def _call_artifact_repository(self, run: TrackedRun, method: str, *args: str) -> None:
        """Call the named method of a run's artifact repository.

        The repository is found by its address and not by the run's id, since the sink may not have written the run yet.
        """
        with self._errors_as_refusals():
            repository = get_artifact_repository(run.artifacts, self._target.uri)
            with self._timed():
                getattr(repository, method)(*args)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Tell the driver whether the block was quick, if it ends without an error."""
        started = time.monotonic()
        yield
        self._send_news(quick=time.monotonic() - started < QUICK_CALL_SECONDS)

    @contextlib.contextmanager
    def _errors_as_refusals(self) -> Iterator[None]:
        """Turn an error that concerns only one run into Refused, and let all others through.

        To tell the two apart, MLflow is asked for the experiment. If it answers, it is up and has refused this write.
        """
        try:
            yield
        except (sqlite3.Error, FileNotFoundError, shutil.Error):
            raise  # SQLite's batches hold many runs, and a missing file is no fault of the tracker's
        except Exception as error:
            self.client.get_experiment(self._experiment_id)  # a server that is down raises here too
            raise Refused(f"{type(error).__name__}: {error}") from error


def _key_and_note(tags: Mapping[str, str]) -> tuple[str, SyncNote]:
    """Return a run's key and its note, from its tags in MLflow."""
    key = ".".join(tags[name] for name in ("sweep.trial", "sweep.refresh") if name in tags)
    if key == PARENT_KEY:
        return key, {"store": tags.get("sweep.store"), "host": tags.get("sweep.host")}
    return key, json.loads(tags.get("sweep.synced", "{}"))


def _local_artifacts(run: TrackedRun) -> Path | None:
    """Return the folder of a run's artifacts, or None if they are not on this machine."""
    if run.artifacts.startswith(("file:", "/")):
        return Path(local_file_uri_to_path(run.artifacts))
    return None
