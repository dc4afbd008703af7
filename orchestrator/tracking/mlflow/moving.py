"""Repairs a database that was copied or moved. MLflow's tables hold absolute addresses, which name the old place."""

import contextlib
import os
import re
import shutil
import sqlite3
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.tracking.mlflow.target import ARTIFACTS_FOLDER, SQLITE_TIMEOUT, Target

ADDRESS_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# This replaces the folder :old by :new at the start of a column's addresses.
REPLACE_PREFIX = (
    "UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
    "WHERE instr({column} || '/', :old || '/') = 1"
)


def repair_addresses(target: Target) -> None:
    """Rewrite the artifact addresses and our path tags in a SQLite database that has moved, to name its new folder.

    If the artifacts have not come along and still lie at the old place, they are copied over.
    """
    if not target.database or not target.artifacts:
        return
    new_folder = target.database.parent / ARTIFACTS_FOLDER
    with contextlib.closing(sqlite3.connect(target.database, timeout=SQLITE_TIMEOUT)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (old_address,) in connection.execute(query, [f"file:%/{ARTIFACTS_FOLDER}"]).fetchall():
            old_folder = Path(local_file_uri_to_path(old_address))
            if old_folder.resolve() == new_folder.resolve():
                continue
            if old_folder.is_dir() and not new_folder.exists():  # `cp -r runs/*` leaves hidden folders behind
                shutil.copytree(old_folder, new_folder, copy_function=_copy_artifact)
            addresses = {"old": old_address, "new": target.artifacts}
            for table, column in ADDRESS_COLUMNS:
                connection.execute(REPLACE_PREFIX.format(table=table, column=column), addresses)
            connection.execute(
                REPLACE_PREFIX.format(table="tags", column="value") + " AND key IN ('sweep.store', 'sweep.checkpoint')",
                {"old": str(old_folder.parent), "new": str(new_folder.parent)},
            )


def _copy_artifact(source: str, target: str) -> None:
    """Copy a file, or link it if it is a checkpoint's. Only those are never written to again, and can be shared."""
    path_among_artifacts = source.rpartition(ARTIFACTS_FOLDER)[2]
    if re.search(r"/artifacts/checkpoints?/|^/models/[^/]+/artifacts/weights/", path_among_artifacts):
        link_or_copy(source, target)
    else:
        shutil.copy(source, target)


def link_or_copy(source: str, target: str) -> None:
    """Make a hard link, which takes no space, or a copy where no link can be made."""
    Path(target).unlink(missing_ok=True)  # it may be a hard link, and copying onto that would change the other file
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
