"""Two ways to write runs: MLflow's client, and straight into its SQLite tables."""

import contextlib
import math
import sqlite3
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sqlalchemy
from alembic.ddl.sqlite import SQLiteImpl
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import append_to_uri_path

from orchestrator.tracking.mlflow.target import Target

COLUMNS = {
    "runs": "run_uuid experiment_id name start_time artifact_uri status lifecycle_stage user_id end_time "
    "deleted_time source_type source_name source_version entry_point_name",
    "params": "run_uuid key value",
    "tags": "run_uuid key value",
    "metrics": "run_uuid key value timestamp step is_nan",
    "latest_metrics": "run_uuid key value timestamp step is_nan",
}
ON_CONFLICT = {
    "tags": "(run_uuid, key) DO UPDATE SET value = excluded.value",
    "latest_metrics": "(run_uuid, key) DO UPDATE SET "
    "value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan "
    "WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)",
}
OLD_PARAM = 500  # characters that older servers take
MOST_ROWS = 20_000  # in one transaction, which keeps readers such as the UI waiting


def open_client(target: Target) -> MlflowClient:
    """The first client makes or upgrades the tables, in hundreds of statements that SQLite's driver commits one by one.

    MLflow cannot go on from most of the states in between, so here they are one transaction that a kill cannot split.
    """
    if not target.database:
        return MlflowClient(target.uri)

    def begin(connection: sqlalchemy.Connection) -> None:
        connection.exec_driver_sql("BEGIN")  # the driver would begin only before a change to rows

    SQLiteImpl.transactional_ddl = True  # or Alembic commits after each revision
    sqlalchemy.event.listen(sqlalchemy.Engine, "begin", begin)
    try:
        return MlflowClient(target.uri)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "begin", begin)


class ClientSink:
    """Times are in milliseconds. Tags never arrive before the rest, since one of them says that it has."""

    def __init__(self, call: Callable[..., Any], experiment: Experiment) -> None:
        """`call` takes the name of a method of MlflowClient, and its arguments."""
        self.call, self.experiment = call, experiment

    def create(self, name: str, started: int, tags: dict[str, str]) -> tuple[str, str]:
        info = self.call("create_run", self.experiment.experiment_id, started, tags, name).info
        return info.run_id, info.artifact_uri

    def set_status(self, run: str, status: str, ended: int) -> None:
        if status == "RUNNING":
            self.call("update_run", run, status)
        else:
            self.call("set_terminated", run, status, ended)

    def write(self, run: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        try:
            self._write(run, metrics, params, tags)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" or all(len(x) <= OLD_PARAM for x in params.values()):
                raise
            self._write(run, metrics, {key: value[:OLD_PARAM] for key, value in params.items()}, tags)

    def _write(self, run: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        entries = [Param(*item) for item in params.items()]
        while len(metrics) > 800 or len(entries) > 100:
            self.call("log_batch", run, metrics[:800], entries[:100])
            metrics, entries = metrics[800:], entries[100:]
        self.call("log_batch", run, metrics, entries, [RunTag(*item) for item in tags.items()])

    def flush(self) -> None:
        pass


class SqliteSink:
    """Many runs in one transaction. The client makes about ten for each run, and they cost more than a short trial."""

    def __init__(self, database: Path, experiment: Experiment, alive: Callable[[], None]) -> None:
        self.database, self.experiment, self.alive = database, experiment, alive
        self._rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._statuses: list[tuple[str, int | None, str]] = []
        self._names: list[tuple[str, str]] = []

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        return contextlib.closing(sqlite3.connect(f"{self.database.as_uri()}?mode=rw", uri=True, timeout=20))

    def knows_schema(self) -> bool:
        """False for an MLflow whose tables have other columns than those that are written here."""
        query = "SELECT name FROM pragma_table_info(?)"
        with contextlib.suppress(sqlite3.Error), self._connect() as connection:
            found = {table: {name for (name,) in connection.execute(query, [table])} for table in COLUMNS}
            return found == {table: set(columns.split()) for table, columns in COLUMNS.items()}
        return False

    def create(self, name: str, started: int, tags: dict[str, str]) -> tuple[str, str]:
        run, experiment = uuid.uuid4().hex, self.experiment
        artifacts = append_to_uri_path(experiment.artifact_location, run, "artifacts")
        own = run, int(experiment.experiment_id), name, started, artifacts, "RUNNING", "active"
        self._rows["runs"].append((*own, tags.get("mlflow.user", "unknown"), None, None, "UNKNOWN", "", "", ""))
        self._rows["tags"] += [(run, *item) for item in {**tags, "mlflow.runName": name}.items()]
        return run, artifacts

    def set_status(self, run: str, status: str, ended: int) -> None:
        self._statuses.append((status, None if status == "RUNNING" else ended, run))

    def write(self, run: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        points = [(run, x.key, _storable(x.value), x.timestamp, x.step, math.isnan(x.value)) for x in metrics]
        self._rows["metrics"] += points
        latest: dict[str, tuple[Any, ...]] = {}
        for point in points:
            if (best := latest.get(point[1])) is None or point[4:1:-1] > best[4:1:-1]:
                latest[point[1]] = point
        self._rows["latest_metrics"] += latest.values()
        self._rows["params"] += [(run, *item) for item in params.items()]
        self._rows["tags"] += [(run, *item) for item in tags.items()]
        self._names += [(tags["mlflow.runName"], run)] if "mlflow.runName" in tags else []
        if sum(map(len, self._rows.values())) > MOST_ROWS:
            self.flush()

    def flush(self) -> None:
        if not (self._rows or self._statuses):
            return
        with self._connect() as connection, connection:
            for table, columns in COLUMNS.items():
                names = columns.split()
                connection.executemany(
                    f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))}) "
                    f"ON CONFLICT {ON_CONFLICT.get(table, 'DO NOTHING')}",
                    self._rows.pop(table, ()),
                )
            update = "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?"
            connection.executemany(update, self._statuses)
            connection.executemany("UPDATE runs SET name = ? WHERE run_uuid = ?", self._names)
        self._statuses, self._names = [], []
        self.alive()

    def erase(self, runs: list[str], view: str) -> None:
        """For good, with the sweep's saved view. MLflow's own deletion keeps every row."""
        with self._connect() as connection:
            with connection:
                for table in reversed(COLUMNS):
                    connection.executemany(f"DELETE FROM {table} WHERE run_uuid = ?", zip(runs))
                connection.execute("DELETE FROM experiment_tags WHERE key = ?", [view])
            with contextlib.suppress(sqlite3.OperationalError):  # a busy or a full disk: later runs reuse the pages
                connection.execute("VACUUM")


def _storable(value: float) -> float:
    """As MLflow keeps them: NaN is 0 with a flag, and infinity is the largest number."""
    return 0.0 if math.isnan(value) else max(min(value, sys.float_info.max), -sys.float_info.max)
