"""MLflow's tables hold absolute addresses. In a database that was copied or moved, they still name the old place."""

import contextlib
import os
import re
import shutil
import sqlite3
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.tracking.mlflow.target import ARTIFACTS, Target

REPLACE = "UPDATE {0} SET {1} = :new || substr({1}, length(:old) + 1) WHERE instr({1} || '/', :old || '/') = 1"


def settle(target: Target) -> None:
    """Points the artifacts, and our tags, at the folder that the database lies in now."""
    if not (target.database and target.artifacts):
        return
    here = target.database.parent
    with contextlib.closing(sqlite3.connect(target.database, timeout=20)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (address,) in connection.execute(query, [f"file:%/{ARTIFACTS}"]).fetchall():
            if (old := Path(local_file_uri_to_path(address))).resolve() == (here / ARTIFACTS).resolve():
                continue
            if old.is_dir() and not (here / ARTIFACTS).exists():  # `cp -r runs/*` leaves hidden folders behind
                shutil.copytree(old, here / ARTIFACTS, copy_function=_copy_artifact)
            for place in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                connection.execute(REPLACE.format(*place), {"old": address, "new": target.artifacts})
            tags = REPLACE.format("tags", "value") + " AND key IN ('sweep.store', 'sweep.checkpoint')"
            connection.execute(tags, {"old": str(old.parent), "new": str(here)})


def _copy_artifact(source: str, target: str) -> None:
    """Only a checkpoint's files are never written to again, so only they can be shared."""
    shared = re.search(r"/artifacts/checkpoints?/", source.rpartition(ARTIFACTS)[2])
    (link_or_copy if shared else shutil.copy)(source, target)


def link_or_copy(source: str, target: str) -> None:
    """On one disk, MLflow's copy of a checkpoint takes no space."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
