"""MLflow makes and upgrades its tables in many steps, and a kill may fall between any two."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.tracker import Trackers
from tests.support.doomed import killed_after
from tests.support.simulation import Simulation


def as_an_older_mlflow_left_it(uri):
    engine = sqlalchemy.create_engine(uri)
    Base.metadata.create_all(engine)
    engine.dispose()
    command.upgrade(_get_alembic_config(uri), "+5")


@pytest.mark.parametrize(("older", "statement"), [(False, "ADD COLUMN"), (True, "DROP TABLE")])
def test_a_writer_killed_while_the_tables_change_leaves_a_database_that_opens(tmp_path, caplog, older, statement):
    Simulation(tmp_path, lambda params, step, state: {"loss": params["x"]}, steps=1).run(
        {"space": {"params.x": [1, 2]}, "objective": {"minimize": "loss"}}
    )
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    if older:
        as_an_older_mlflow_left_it(uri)
    job = {"store": str(tmp_path), "name": "sim", "uri": uri, "stamp": "", "experiment": "sim", "tags": {}}
    writer = [sys.executable, *killed_after(statement, "orchestrator.tracking.writer")]
    with subprocess.Popen(writer, stdin=subprocess.PIPE, start_new_session=True) as doomed:  # it lowers its session
        doomed.stdin.write(json.dumps(job).encode() + b"\n")
        doomed.stdin.flush()
        assert doomed.wait() == -signal.SIGKILL

    Trackers(Tracking(uri=uri), SweepStore(str(tmp_path), "sim")).finish(records=0)
    assert "MLflow at" not in caplog.text
    client = MlflowClient(uri)
    assert len(client.search_runs([client.get_experiment_by_name("sim").experiment_id])) == 3
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
