"""Says which MLflow a sweep is shown in. This does not import MLflow itself."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote

from filelock import FileLock

from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import lacks_password, without_password
from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.local_folder import local_folder

SQLITE_SCHEME = "sqlite:///"
SQLITE_TIMEOUT = 20  # the seconds that a connection waits for another's lock
USUAL_PORT = 5000  # of `sweep ui`
ARTIFACTS_FOLDER = ".mlflow-artifacts"
URI_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})


@dataclass(frozen=True)
class Target:
    """An MLflow server or database, given by its tracking URI."""

    name: ClassVar[str] = "mlflow"
    title: ClassVar[str] = "MLflow"
    uri: str

    @classmethod
    def from_settings(cls, options: Tracking, store: SweepStore) -> "Target | None":
        """Return the sweep's MLflow, or None if MLflow is turned off."""
        return target(options, store.location) if options.enabled else None

    @property
    def database(self) -> Path | None:
        """The file of a SQLite database, or None for any other kind of MLflow."""
        if not self.uri.startswith(SQLITE_SCHEME):
            return None
        escaped_path = self.uri.removeprefix(SQLITE_SCHEME).partition("?")[0]
        return Path(unquote(escaped_path))

    @property
    def path(self) -> Path | None:
        return self.database

    @property
    def shown(self) -> str:
        return without_password(self.uri).partition("?")[0]

    @property
    def has_own_ui(self) -> bool:
        """Whether it is a server, which needs no `sweep ui`."""
        return self.uri.startswith(("http", "databricks"))

    def ui_address(self, port: int = USUAL_PORT) -> str | None:
        """Return where a browser finds it, with `sweep ui` on this port if need be. That is unknown for Databricks."""
        if self.uri.startswith("databricks"):
            return None
        return self.shown.rstrip("/") if self.has_own_ui else f"http://127.0.0.1:{port}"

    @property
    def artifacts(self) -> str | None:
        """The address of the artifacts' folder beside a SQLite database, or None for any other kind of MLflow.

        Without it MLflow would use ./mlruns, wherever the database is.
        """
        return (self.database.parent / ARTIFACTS_FOLDER).as_uri() if self.database else None

    def experiment(self, name: str) -> str:
        """Return the name that an experiment has in this MLflow. Databricks takes only a path in its workspace."""
        if self.uri.startswith("databricks") and not name.startswith("/"):
            return f"/Shared/{name}"
        return name

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        """Return a lock on a SQLite database, which takes only one writer although two sweeps may share it."""
        return FileLock(self.database.with_name(".mlflow.lock")) if self.database else contextlib.nullcontext()


def target(options: Tracking, store: str) -> Target:
    """Return the MLflow that the settings or MLFLOW_TRACKING_URI name, or else a database at the store's location.

    A database's path is made absolute. Stored settings have no password, so MLFLOW_TRACKING_URI may supply that.
    """
    uri = options.uri or os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(local_folder(store) / "mlflow.db")
    environments_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if lacks_password(uri) and Target(uri).shown == Target(environments_uri).shown:
        uri = environments_uri
    database = Target(uri).database
    if not database:
        return Target(uri)
    _, question_mark, query = uri.partition("?")
    return Target(_sqlite_uri(database) + question_mark + query)


def require_password(uri: str) -> None:
    """Raise SpecError if a tracker's address comes from a sweep's stored settings, which lack its password."""
    if lacks_password(uri):
        raise SpecError(
            f"The password of {Target(uri).shown} is not stored with the sweep. Name the spec in place of the sweep's "
            "folder, or set MLFLOW_TRACKING_URI to the whole address."
        )


def _sqlite_uri(database: Path) -> str:
    return SQLITE_SCHEME + str(database.absolute()).translate(URI_ESCAPES)
