"""Which MLflow a sweep is mirrored in."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote

from filelock import FileLock

from orchestrator.core.redaction import without_password
from orchestrator.core.values import digest
from orchestrator.spec.settings import Tracking
from orchestrator.tracking.adapter import Adapter, Job, Say

SQLITE, ARTIFACTS = "sqlite:///", ".mlflow-artifacts"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
# MLflow's own retries take minutes.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}
LONGEST_TAG = 5000  # of older servers


@dataclass(frozen=True)
class Target:
    name: ClassVar[str] = "mlflow"
    title: ClassVar[str] = "MLflow"
    uri: str

    @property
    def database(self) -> Path | None:
        return Path(unquote(self.uri.removeprefix(SQLITE).partition("?")[0])) if self.uri.startswith(SQLITE) else None

    @property
    def path(self) -> Path | None:
        return self.database

    @property
    def has_own_ui(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    def adapter(self, job: Job, say: Say) -> Adapter:
        from orchestrator.tracking.mlflow.adapter import MlflowAdapter

        return MlflowAdapter(job, say)

    def experiment(self, name: str) -> str:
        """Databricks takes only a path in its workspace."""
        return f"/Shared/{name}" if self.uri.startswith("databricks") and not name.startswith("/") else name

    @property
    def shown(self) -> str:
        return without_password(self.uri).partition("?")[0]

    @property
    def artifacts(self) -> str | None:
        """MLflow would put them in ./mlruns, wherever the database is."""
        return (self.database.parent / ARTIFACTS).as_uri() if self.database else None

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        """SQLite takes one writer, and two sweeps may share it."""
        return FileLock(self.database.with_name(".mlflow.lock")) if self.database else contextlib.nullcontext()


def local_folder(store: str) -> Path:
    """For a tracker's files, which cannot lie on S3."""
    return Path.home() / ".sweep" / digest(store) if store.startswith("s3://") else Path(store)


def target(options: Tracking, store: str) -> Target:
    chosen = Target(options.uri or os.environ.get("MLFLOW_TRACKING_URI") or _uri(local_folder(store) / "mlflow.db"))
    return Target(_uri(chosen.database) + "".join(chosen.uri.partition("?")[1:])) if chosen.database else chosen


def _uri(database: Path) -> str:
    return SQLITE + str(database.absolute()).translate({ord(x): f"%{ord(x):X}" for x in "%?#"})
