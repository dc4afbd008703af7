"""Defines two ways to write runs: through MLflow's client, and straight into its SQLite tables.

Both sinks have the same methods, and take times in milliseconds. Tags never arrive before the rest of a write, since
one of them says that the rest has arrived.
"""

import contextlib
import math
import sqlite3
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy
from alembic.ddl.sqlite import SQLiteImpl
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import append_to_uri_path

from orchestrator.tracking.mlflow.target import SQLITE_TIMEOUT, Target

MAX_PARAM_LENGTH_OF_OLD_SERVERS = 500
METRICS_PER_BATCH = 800
PARAMS_PER_BATCH = 100
MAX_BUFFERED_ROWS = 20_000  # in one transaction, which keeps readers such as the UI waiting


class _RunRow(NamedTuple):
    """A row of MLflow's table `runs`, with the values that its client gives a new run."""

    run_uuid: str
    experiment_id: int
    name: str
    start_time: int
    artifact_uri: str
    user_id: str
    status: str = "RUNNING"
    lifecycle_stage: str = "active"
    end_time: int | None = None
    deleted_time: int | None = None
    source_type: str = "UNKNOWN"
    source_name: str = ""
    source_version: str = ""
    entry_point_name: str = ""


class _MetricRow(NamedTuple):
    """A row of MLflow's tables `metrics` and `latest_metrics`."""

    run_uuid: str
    key: str
    value: float
    timestamp: int
    step: int
    is_nan: bool


# The tables that are written, in an order in which no row refers to a later one.
COLUMNS = {
    "runs": _RunRow._fields,
    "params": ("run_uuid", "key", "value"),
    "tags": ("run_uuid", "key", "value"),
    "metrics": _MetricRow._fields,
    "latest_metrics": _MetricRow._fields,
}
MODEL_TABLES = ("logged_model_metrics", "logged_model_params", "logged_model_tags", "logged_models")
ON_CONFLICT = {
    "tags": "(run_uuid, key) DO UPDATE SET value = excluded.value",
    "latest_metrics": "(run_uuid, key) DO UPDATE SET "
    "value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan "
    "WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)",
}


def open_client(target: Target) -> MlflowClient:
    """Return an MLflow client. For SQLite, the tables are made or upgraded in one transaction that a kill cannot split.

    MLflow sets up the tables when the first client is made, in hundreds of statements that SQLite's driver would commit
    one by one. It cannot recover a database that was left in most of the states in between.
    """
    if not target.database:
        return MlflowClient(target.uri)
    if not target.database.exists():  # SQLite would never let the group write, whatever the umask
        target.database.parent.mkdir(parents=True, exist_ok=True)
        target.database.touch()

    def begin(connection: sqlalchemy.Connection) -> None:
        connection.exec_driver_sql("BEGIN")  # the driver would begin only before a change to rows

    SQLiteImpl.transactional_ddl = True  # otherwise Alembic commits after each revision
    sqlalchemy.event.listen(sqlalchemy.Engine, "begin", begin)
    try:
        return MlflowClient(target.uri)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "begin", begin)


class ClientSink:
    """Writes each change at once, through MLflow's client."""

    def __init__(self, call_client: Callable[..., Any], experiment: Experiment) -> None:
        """`call_client` takes the name of a method of MlflowClient, and its arguments."""
        self._call_client = call_client
        self._experiment = experiment

    def create(self, name: str, started: int, tags: dict[str, str]) -> tuple[str, str]:
        """Make a run, and return its id and the address of its artifacts."""
        run = self._call_client("create_run", self._experiment.experiment_id, started, tags, name)
        return run.info.run_id, run.info.artifact_uri

    def set_status(self, run_id: str, status: str, ended: int) -> None:
        """Set a run's status, and its end time unless it is running."""
        if status == "RUNNING":
            self._call_client("update_run", run_id, status)
        else:
            self._call_client("set_terminated", run_id, status, ended)

    def write(self, run_id: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        """Add to a run. If the server refuses long params, try again with them cut to what older servers take."""
        try:
            self._write_in_batches(run_id, metrics, params, tags)
        except MlflowException as error:
            short_params = {key: value[:MAX_PARAM_LENGTH_OF_OLD_SERVERS] for key, value in params.items()}
            if error.error_code != "INVALID_PARAMETER_VALUE" or short_params == params:
                raise
            self._write_in_batches(run_id, metrics, short_params, tags)

    def _write_in_batches(
        self, run_id: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        """Write in batches of the size that a server takes. The tags go with the last."""
        param_entities = [Param(key, value) for key, value in params.items()]
        while len(metrics) > METRICS_PER_BATCH or len(param_entities) > PARAMS_PER_BATCH:
            self._call_client("log_batch", run_id, metrics[:METRICS_PER_BATCH], param_entities[:PARAMS_PER_BATCH])
            metrics = metrics[METRICS_PER_BATCH:]
            param_entities = param_entities[PARAMS_PER_BATCH:]
        tag_entities = [RunTag(key, value) for key, value in tags.items()]
        self._call_client("log_batch", run_id, metrics, param_entities, tag_entities)

    def flush(self) -> None:
        """Do nothing, since nothing is buffered."""


class SqliteSink:
    """Buffers the changes to many runs, and writes them in one transaction.

    The client makes about ten transactions for each run, and those cost more than a short trial.
    """

    def __init__(self, database: Path, experiment: Experiment, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called after each transaction."""
        self._database = database
        self._experiment = experiment
        self._on_progress = on_progress
        self._rows: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)  # by table
        self._new_statuses: list[tuple[str, int | None, str]] = []  # each with its end time and its run's id
        self._new_names: list[tuple[str, str]] = []  # each with its run's id

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        """Open the database, without making it if it is gone."""
        address = f"{self._database.as_uri()}?mode=rw"
        return contextlib.closing(sqlite3.connect(address, uri=True, timeout=SQLITE_TIMEOUT))

    def knows_schema(self) -> bool:
        """Tell whether this MLflow's tables have exactly the columns that are written here."""
        try:
            with self._connect() as connection:
                return all(_columns_of(table, connection) == set(columns) for table, columns in COLUMNS.items())
        except sqlite3.Error:
            return False

    def create(self, name: str, started: int, tags: dict[str, str]) -> tuple[str, str]:
        """Buffer a new run, and return its id and the address of its artifacts."""
        run_id = uuid.uuid4().hex
        artifacts = append_to_uri_path(self._experiment.artifact_location, run_id, "artifacts")
        row = _RunRow(
            run_uuid=run_id,
            experiment_id=int(self._experiment.experiment_id),
            name=name,
            start_time=started,
            artifact_uri=artifacts,
            user_id=tags.get("mlflow.user", "unknown"),
        )
        self._rows["runs"].append(row)
        self._buffer_pairs("tags", run_id, {**tags, "mlflow.runName": name})
        return run_id, artifacts

    def set_status(self, run_id: str, status: str, ended: int) -> None:
        """Buffer a run's new status, and its end time unless it is running."""
        end_time = None if status == "RUNNING" else ended
        self._new_statuses.append((status, end_time, run_id))

    def write(self, run_id: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        """Buffer additions to a run, and flush if the buffer is full."""
        metric_rows = [
            _MetricRow(
                run_id, metric.key, _storable(metric.value), metric.timestamp, metric.step, math.isnan(metric.value)
            )
            for metric in metrics
        ]
        self._rows["metrics"] += metric_rows
        self._rows["latest_metrics"] += _latest_of_each_metric(metric_rows)
        self._buffer_pairs("params", run_id, params)
        self._buffer_pairs("tags", run_id, tags)
        if "mlflow.runName" in tags:
            self._new_names.append((tags["mlflow.runName"], run_id))
        if sum(len(rows) for rows in self._rows.values()) > MAX_BUFFERED_ROWS:
            self.flush()

    def _buffer_pairs(self, table: str, run_id: str, pairs: dict[str, str]) -> None:
        self._rows[table] += [(run_id, key, value) for key, value in pairs.items()]

    def flush(self) -> None:
        """Write all that is buffered, in one transaction."""
        if not self._rows and not self._new_statuses:
            return
        with self._connect() as connection, connection:
            for table in COLUMNS:
                connection.executemany(_insert_statement(table), self._rows.pop(table, ()))
            set_status = "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?"
            connection.executemany(set_status, self._new_statuses)
            connection.executemany("UPDATE runs SET name = ? WHERE run_uuid = ?", self._new_names)
        self._new_statuses = []
        self._new_names = []
        self._on_progress()

    def erase(self, run_ids: list[str], view_tag: str) -> None:
        """Delete runs for good, and the sweep's saved view. MLflow's own deletion would keep every row."""
        parameters = [(run_id,) for run_id in run_ids]
        with self._connect() as connection:
            with connection:
                for table in reversed(COLUMNS):
                    connection.executemany(f"DELETE FROM {table} WHERE run_uuid = ?", parameters)
                _erase_deleted_models(connection, parameters)
                connection.execute("DELETE FROM experiment_tags WHERE key = ?", [view_tag])
            with contextlib.suppress(sqlite3.OperationalError):  # if it is busy or the disk full, the pages get reused
                connection.execute("VACUUM")


def _erase_deleted_models(connection: sqlite3.Connection, run_ids: list[tuple[str]]) -> None:
    """Remove the rows of these runs' models that are marked as deleted, and the runs' links to all their models."""
    deleted = "SELECT model_id FROM logged_models WHERE source_run_id = ? AND lifecycle_stage = 'deleted'"
    for table in MODEL_TABLES:
        connection.executemany(f"DELETE FROM {table} WHERE model_id IN ({deleted})", run_ids)
    connection.executemany("DELETE FROM inputs WHERE source_type = 'RUN_OUTPUT' AND source_id = ?", run_ids)


def _columns_of(table: str, connection: sqlite3.Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _insert_statement(table: str) -> str:
    """Return the SQL that inserts a row into a table. A row that exists already stays, unless ON_CONFLICT says more."""
    columns = COLUMNS[table]
    placeholders = ", ".join("?" * len(columns))
    on_conflict = ON_CONFLICT.get(table, "DO NOTHING")
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders}) ON CONFLICT {on_conflict}"


def _latest_of_each_metric(rows: list[_MetricRow]) -> list[_MetricRow]:
    """Return each metric's latest row, as MLflow orders them: by step, then by time, and then by value."""
    latest: dict[str, _MetricRow] = {}
    for row in rows:
        rival = latest.get(row.key)
        if rival is None or (row.step, row.timestamp, row.value) > (rival.step, rival.timestamp, rival.value):
            latest[row.key] = row
    return list(latest.values())


def _storable(value: float) -> float:
    """Return a value as MLflow stores it: NaN is 0, beside a flag, and infinity is the largest float."""
    if math.isnan(value):
        return 0.0
    return max(min(value, sys.float_info.max), -sys.float_info.max)
