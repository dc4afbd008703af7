"""Removes a sweep from its store. Only what a sweep writes is touched, since a folder may be named by mistake."""

import contextlib

from orchestrator.store.ledger import HEAD_FILE
from orchestrator.store.sweeps import (
    IDENTITY_PARTS,
    RESULT_FOLDERS,
    TRACKER_FILES,
    TRACKERS,
    WORKING_FOLDERS,
    SweepStore,
)


def delete_contents(store: SweepStore) -> None:
    """Delete all of a sweep but its claims and its format file. The caller must hold the claim."""
    # The trackers' records go first, and the ledger before the files that it names.
    for part in (*TRACKER_FILES, *TRACKERS, HEAD_FILE, *RESULT_FOLDERS, *WORKING_FOLDERS):
        store.files.delete(f"{store.name}/{part}")


def delete_folder(store: SweepStore) -> list[str]:
    """Delete the rest of a sweep, once its claim is released. Return the files that no sweep wrote, which stay."""
    for part in IDENTITY_PARTS:
        store.files.delete(f"{store.name}/{part}")
    local_folder = store.files.local(store.name)
    if local_folder:
        with contextlib.suppress(OSError):  # it is not empty
            local_folder.rmdir()
    return list(store.files.list(store.name))
