"""Opens MLflow's client so that a kill cannot ruin a SQLite database.

The first client makes or upgrades the tables, in hundreds of statements that SQLite's driver commits one by one.
MLflow cannot go on from most of the states in between, so here they are one transaction.
"""

import sqlalchemy
from alembic.ddl.sqlite import SQLiteImpl
from mlflow import MlflowClient

from orchestrator.tracking.target import Target


def _begin(connection: sqlalchemy.Connection) -> None:
    connection.exec_driver_sql("BEGIN")  # the driver would begin only before a change to rows


def open_client(target: Target) -> MlflowClient:
    if not target.database:
        return MlflowClient(target.uri)
    SQLiteImpl.transactional_ddl = True  # or Alembic commits after each revision
    sqlalchemy.event.listen(sqlalchemy.Engine, "begin", _begin)
    try:
        return MlflowClient(target.uri)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "begin", _begin)
