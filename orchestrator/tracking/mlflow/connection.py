"""Calls one MLflow and its artifacts, tells the driver of the progress, and sorts out the errors."""

import contextlib
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.core.permissions import follow_umask
from orchestrator.tracking.adapter import Refused, SendNews
from orchestrator.tracking.mlflow import moving
from orchestrator.tracking.mlflow.sinks import open_client
from orchestrator.tracking.mlflow.target import Target

QUICK_CALL_SECONDS = 0.5


class Connection:
    """The way to one MLflow.

    Artifacts are found by their address and not by their run's id, since a sink may not have written the run yet.

    Attributes:
        experiment_id: That of the open sweep. The adapter sets it.
    """

    def __init__(self, target: Target, send_news: SendNews) -> None:
        self.client = open_client(target)
        self.send_news = send_news
        self.experiment_id = ""
        self._target = target

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        """Call the named method of MlflowClient, and tell the driver whether the answer came quickly."""
        with self._timed():
            return getattr(self.client, method)(*args, **kwargs)

    def search(self, method: str, *args: object) -> Iterator[Any]:
        """Yield the results of one of the client's searches, from all their pages."""
        page_token = None
        while True:
            page = self.call(method, *args, page_token=page_token)
            yield from page
            page_token = page.token
            if not page_token:
                return

    def call_repository(self, artifacts: str, method: str, *args: str) -> None:
        """Call the named method of the repository of the artifacts at this address."""
        with self.errors_as_refusals():
            repository = get_artifact_repository(artifacts, self._target.uri)
            with self._timed():
                getattr(repository, method)(*args)

    def put_checkpoint(self, artifacts: str, source: Path, path: str) -> None:
        """Put a folder whose files never change at a path among some artifacts. On one disk, the files are linked."""
        folder = local_artifacts(artifacts)
        if not folder:
            self.call_repository(artifacts, "log_artifacts", str(source), path)
            return
        shutil.rmtree(folder / path, ignore_errors=True)
        shutil.copytree(source, folder / path, copy_function=moving.link_or_copy)
        follow_umask(folder / path)  # the source may be a temporary folder, which only its owner can open

    def delete_all_artifacts(self, artifacts: str, owner_id: str) -> None:
        """Delete a run's or a model's artifacts. On this machine, MLflow's folder around them goes too."""
        folder = local_artifacts(artifacts)
        if folder:
            shutil.rmtree(folder.parent if folder.parent.name == owner_id else folder, ignore_errors=True)
        else:
            self.call_repository(artifacts, "delete_artifacts")

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Tell the driver whether the block was quick, if it ends without an error."""
        started = time.monotonic()
        yield
        self.send_news(quick=time.monotonic() - started < QUICK_CALL_SECONDS)

    @contextlib.contextmanager
    def errors_as_refusals(self) -> Iterator[None]:
        """Turn an error that concerns only one run into Refused, and let all others through.

        To tell the two apart, MLflow is asked for the experiment. If it answers, it is up and has refused this write.
        """
        try:
            yield
        except (sqlite3.Error, FileNotFoundError, shutil.Error):
            raise  # SQLite's batches hold many runs, and a missing file is no fault of the tracker's
        except Exception as error:
            self.client.get_experiment(self.experiment_id)  # a server that is down raises here too
            raise Refused(f"{type(error).__name__}: {error}") from error


def local_artifacts(artifacts: str) -> Path | None:
    """Return the folder of the artifacts at an address, or None if they are not on this machine."""
    if artifacts.startswith(("file:", "/")):
        return Path(local_file_uri_to_path(artifacts))
    return None
