"""The follower's Adapter for MLflow: its names, limits, tags and artifacts."""

import contextlib
import functools
import json
import posixpath
import re
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.core.values import digest
from orchestrator.tracking.adapter import NAME, Job, Point, Refused, Say, Status, TrackedRun
from orchestrator.tracking.mlflow import moving, table
from orchestrator.tracking.mlflow.sinks import ClientSink, SqliteSink, open_client
from orchestrator.tracking.mlflow.target import LONGEST_TAG, Target

LONGEST_NAME, LONGEST_PARAM = 240, 6000
QUICK = 0.5  # seconds for one call
OWN_TAGS = {"sweep.git": "mlflow.source.git.commit", NAME: "mlflow.runName"}


@functools.lru_cache(maxsize=65536)
def legal(name: str) -> str:
    """A legal name stays. Any other gets a digest of itself, so that `pass@1` and `pass#1` stay apart."""
    cleaned = re.sub(r"[^/\w.\- :]", "_", name)
    if posixpath.normpath(cleaned) != cleaned or cleaned.startswith(("/", "..")) or cleaned == ".":
        cleaned = re.sub(r"[/.]", "_", cleaned)
    fits = cleaned == name and 0 < len(name) <= LONGEST_NAME
    return name if fits else f"{cleaned[: LONGEST_NAME - 7]}-{digest(name, 6)}"


def _text(key: str, value: Any, longest: int) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return text[-longest:] if key == "sweep.error" else text[:longest]  # a traceback ends with its cause


class MlflowAdapter:
    name, keeps_files = "mlflow", True

    def __init__(self, job: Job, say: Say) -> None:
        self.job, self.say, self.target = job, say, Target(job.uri)
        self.client = open_client(self.target)
        self._tags = {legal(name): value[:LONGEST_TAG] for name, value in job.tags.items()}
        self._steps: dict[str, dict[str, int]] = {}
        self._page: dict[str, str] = {}
        moving.settle(self.target)

    @contextlib.contextmanager
    def _for_one_run(self) -> Iterator[None]:
        """A server that is down fails the next question too. SQLite's batches hold many runs."""
        try:
            yield
        except (sqlite3.Error, FileNotFoundError, shutil.Error):
            raise
        except Exception as error:
            self.client.get_experiment(self._experiment)
            raise Refused(f"{type(error).__name__}: {error}") from error

    def _timed(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        result = function(*arguments, **options)
        self.say(quick=time.monotonic() - started < QUICK)
        return result

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._timed(getattr(self.client, method), *arguments, **options)

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        name = self.target.experiment(self.job.experiment)
        experiment = self._call("get_experiment_by_name", name)
        if not experiment:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # the UI then opens on runs, not on traces
            created = self._call("create_experiment", name, self.target.artifacts, kind)
            experiment = self._call("get_experiment", created)
        elif experiment.lifecycle_stage != "active":
            self._call("restore_experiment", experiment.experiment_id)
        direct = SqliteSink(self.target.database, experiment, self.say) if self.target.database else None
        self.sink = direct if direct and direct.knows_schema() else ClientSink(self._call, experiment)
        self._experiment, self._uid, runs = experiment.experiment_id, uid, {}
        for run in self._search(ViewType.ACTIVE_ONLY):
            synced = json.loads(run.data.tags.get("sweep.synced", "{}"))
            key = ".".join(run.data.tags[x] for x in ("sweep.trial", "sweep.refresh") if x in run.data.tags)
            synced = synced if key else {x: run.data.tags.get(f"sweep.{x}") for x in ("store", "host")}
            self._steps[run.info.run_id] = {x.key: x.step for x in run.data.to_proto().metrics}
            runs[key] = TrackedRun(run.info.run_id, run.info.artifact_uri, synced)
        self._parent = runs[""] = runs.get("") or self.create("", started, self.job.name)
        return runs

    def _search(self, kinds: int) -> Iterator[Any]:
        query, token = f"tags.`sweep.uid` = '{self._uid}'", None
        while True:
            yield from (page := self._call("search_runs", [self._experiment], query, kinds, 1000, page_token=token))
            if not (token := page.token):
                return

    def last_step(self, run: TrackedRun, metric: str) -> int:
        return self._steps.get(run.id, {}).get(legal(metric), -1)

    def create(self, trial: str, started: float, name: str) -> TrackedRun:
        trial, _, refresh = trial.partition(".")
        tags = self._tags | ({"sweep.trial": trial, "mlflow.parentRunId": self._parent.id} if trial else {})
        tags |= {"sweep.refresh": refresh} if refresh else {}
        tags |= {"sweep.uid": self._uid, "sweep.name": self.job.name, "mlflow.source.name": "sweep"}
        with self._for_one_run():
            return TrackedRun(*self.sink.create(name, int(started * 1000), tags))

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        tags = {**tags, **(self._tags if run is self._parent else {"sweep.synced": json.dumps(run.synced)})}
        labels = {
            OWN_TAGS.get(key, key): _text(key, value, LONGEST_TAG) for key, value in tags.items() if value is not None
        }
        metrics = [Metric(legal(x.key), x.value, x.time, x.step) for x in points]
        with self._for_one_run():
            self.sink.write(run.id, metrics, {legal(x): _text(x, y, LONGEST_PARAM) for x, y in params.items()}, labels)

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        with self._for_one_run():
            self.sink.set_status(run.id, status, int(when * 1000))

    def discard(self, run: TrackedRun) -> None:
        self.sink.flush()
        with self._for_one_run():
            self._call("delete_run", run.id)

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        tag = table.saved_view(self._uid, list(map(legal, axes)), list(map(legal, metrics)), ascending)
        with self._for_one_run():
            self._call("set_experiment_tag", self._experiment, *tag)
        self._page = {"page": table.page(self._experiment, self._uid)}

    def erase(self) -> None:
        """A server only marks a run as deleted, so its files are removed first."""
        self.sink.flush()
        runs = [run.info for run in self._search(ViewType.ALL)]
        for info in runs:
            run = TrackedRun(info.run_id, info.artifact_uri)
            if folder := _folder(run):
                shutil.rmtree(folder.parent if folder.parent.name == run.id else folder, ignore_errors=True)
            else:
                self._artifacts(run, "delete_artifacts")
        if isinstance(self.sink, SqliteSink):
            return self.sink.erase([info.run_id for info in runs], table.tag_of(self._uid))
        for info in (x for x in runs if x.lifecycle_stage == "active"):
            self._call("delete_run", info.run_id)
        return None

    def flush(self) -> None:
        self.sink.flush()

    def close(self) -> None:
        pass

    def place(self) -> dict[str, str]:
        names = {"experiment": self._experiment, "experiment_name": self.job.experiment}
        return {"uri": self.target.shown, **names, **self._page}

    # Artifacts go by their address and not by the run's id, since the sink may not have written the run yet.

    def _artifacts(self, run: TrackedRun, method: str, *arguments: str) -> None:
        with self._for_one_run():
            self._timed(getattr(get_artifact_repository(run.artifacts, self.target.uri), method), *arguments)

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        if checkpoint and (folder := _folder(run)):
            shutil.rmtree(folder / checkpoint, ignore_errors=True)
            shutil.copytree(source, folder / checkpoint, copy_function=moving.link_or_copy)
        elif checkpoint or source.is_dir():
            self._artifacts(run, "log_artifacts", str(source), checkpoint or source.name)
        else:
            self._artifacts(run, "log_artifact", str(source))

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        if folder := _folder(run):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)  # a copy of the store may share the file
            (folder / name).write_bytes(text.encode(errors="replace"))
            return
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(text.encode(errors="replace"))
            self.put(run, Path(scratch, name))

    def delete(self, run: TrackedRun, path: str) -> None:
        if folder := _folder(run):  # MLflow would decode a % in the path twice, and delete elsewhere
            shutil.rmtree(folder / path, ignore_errors=True)
        else:
            self._artifacts(run, "delete_artifacts", path)


def _folder(run: TrackedRun) -> Path | None:
    return Path(local_file_uri_to_path(run.artifacts)) if run.artifacts.startswith(("file:", "/")) else None
