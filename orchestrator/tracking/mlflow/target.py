"""Which MLflow a sweep is mirrored in."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from orchestrator.core.redaction import without_password
from orchestrator.core.values import digest
from orchestrator.spec.settings import Tracking

SQLITE, ARTIFACTS = "sqlite:///", ".mlflow-artifacts"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class Target:
    uri: str

    @property
    def database(self) -> Path | None:
        return Path(unquote(self.uri.removeprefix(SQLITE).partition("?")[0])) if self.uri.startswith(SQLITE) else None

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


def target(options: Tracking, store: str) -> Target:
    folder = Path.home() / ".sweep" / digest(store) if store.startswith("s3://") else Path(store)
    chosen = Target(options.uri or os.environ.get("MLFLOW_TRACKING_URI") or _uri(folder / "mlflow.db"))
    return Target(_uri(chosen.database) + "".join(chosen.uri.partition("?")[1:])) if chosen.database else chosen


def _uri(database: Path) -> str:
    return SQLITE + str(database.absolute()).translate({ord(x): f"%{ord(x):X}" for x in "%?#"})
