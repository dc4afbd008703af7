"""Which MLflow a sweep is mirrored in."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from orchestrator.core.redaction import without_password
from orchestrator.core.values import digest
from orchestrator.spec.settings import Tracking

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
        return Path(self.uri.removeprefix("sqlite:///")) if self.uri.startswith("sqlite:///") else None

    @property
    def shown(self) -> str:
        return without_password(self.uri).partition("?")[0]

    @property
    def artifacts(self) -> str | None:
        """MLflow would put them in ./mlruns, wherever the database is."""
        return (self.database.parent / ".mlflow-artifacts").as_uri() if self.database else None

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        """SQLite takes one writer, and two sweeps may share it."""
        return FileLock(self.database.with_name(".mlflow.lock")) if self.database else contextlib.nullcontext()


def target(options: Tracking, store: str) -> Target:
    folder = Path.home() / ".sweep" / digest(store) if store.startswith("s3://") else Path(store)
    chosen = Target(options.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}")
    return Target(f"sqlite:///{chosen.database.absolute()}") if chosen.database else chosen
