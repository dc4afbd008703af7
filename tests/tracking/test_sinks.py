"""Writing SQLite directly must leave what MLflow's own client would."""

import math
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient
from mlflow.entities import Metric

from orchestrator.tracking.mlflow.sinks import ClientSink, SqliteSink

TEXTS = ["", "plain", "'); DROP TABLE runs; --", "损失 🙂", "x" * 6000]
VALUES = [0.0, -1.5, 2.0, 1e-300, math.nan, math.inf, -math.inf]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder? #1") / "mlflow.db"
    made = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{made}").create_experiment("sinks", (made.parent / "artifacts").as_uri())
    shutil.copy(made, path)
    return made, path


def history(sink, seed):
    draw = random.Random(seed)
    run, artifacts = sink.create(f"run-{seed}", 1000, {"team": draw.choice(TEXTS)})
    for turn in range(4):
        points = [
            Metric(draw.choice("ab"), draw.choice(VALUES), draw.randrange(3), draw.randrange(3))
            for _ in range(draw.randrange(6))
        ]
        sink.write(run, points, {f"p{turn}": draw.choice(TEXTS)}, {draw.choice("st"): draw.choice(TEXTS)})
        sink.set_status(run, draw.choice(["RUNNING", "FINISHED", "KILLED", "SCHEDULED"]), 2000 + turn)
        if draw.random() < 0.5:
            sink.flush()
    sink.flush()
    return run, artifacts


def rows(path, run):
    """Every row of any table that names the run, so that a table which a later MLflow adds is noticed."""
    with closing(sqlite3.connect(path)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        found = [repr((table, row)) for table in tables for row in connection.execute(f"SELECT * FROM `{table}`")]
    return sorted(row.replace(run, "RUN") for row in found if run in row)


@pytest.mark.parametrize("seed", range(8))
def test_both_sinks_leave_the_same_rows(database, seed):
    path, client = database[0], MlflowClient(f"sqlite:///{database[0]}")
    experiment = client.get_experiment_by_name("sinks")
    direct = SqliteSink(path, experiment, lambda: None)
    assert direct.knows_schema()
    ours, artifacts = history(direct, seed)
    theirs, _ = history(ClientSink(lambda name, *values: getattr(client, name)(*values), experiment), seed)
    assert rows(path, ours) == rows(path, theirs)
    assert client.get_run(ours).info.artifact_uri == artifacts


def test_a_changed_schema_is_left_to_the_client(database):
    sink = SqliteSink(database[1], None, lambda: None)
    assert sink.knows_schema()
    with closing(sqlite3.connect(database[1])) as connection:
        connection.execute("ALTER TABLE metrics ADD COLUMN owner TEXT")
    assert not sink.knows_schema()
