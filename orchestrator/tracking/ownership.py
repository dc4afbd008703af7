"""Finds a sweep's own runs in a tracker. A copy has the same uid as its original, and must leave those runs alone."""

import os
import platform
from pathlib import Path

from orchestrator.core.errors import SweepError
from orchestrator.core.history import History
from orchestrator.core.values import digest
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import PARENT_KEY, Adapter, TrackedRun


def open_runs(adapter: Adapter, store: SweepStore, history: History) -> tuple[str, dict[str, TrackedRun]]:
    """Return the uid that the sweep has in a tracker, and its runs there.

    The parent run notes the store address from which it was written. If that is another address, the runs are taken
    over only if the sweep has moved away from it. Otherwise this sweep is a copy: it derives a new uid from its own
    address, and looks again under that uid. A missing parent run is created.
    """
    first_invocation = history.runs[0]
    uid = store.tracked(adapter.name).get("uid", first_invocation.uid)
    while True:
        runs = adapter.open(uid, first_invocation.time)
        parent_note = runs[PARENT_KEY].synced
        address = parent_note.get("store")
        host = parent_note.get("host") or first_invocation.host
        if (
            not address
            or _is_same_place(address, store.address)
            or _has_moved_from(address, host, first_invocation.uid)
        ):
            return uid, runs
        uid = digest([uid, store.address], 32)


def is_unwritten_copy(store: SweepStore, tracker: str, tracker_path: Path | None) -> bool:
    """Tell whether a sweep is a copy whose notes on a tracker are still the original's, so that it has no runs there.

    The tracker is not asked. `tracker_path` is the file or folder that the notes name, if it is local. Older notes do
    not say who wrote them, and then the original is looked for beside that path.
    """
    notes = store.tracked(tracker)
    address = notes.get("store") or (str(tracker_path.parent / store.name) if tracker_path else None)
    if not address or _is_same_place(address, store.address):
        return False
    try:
        invocations = store.history().runs
    except SweepError:
        return False
    return bool(invocations) and not _has_moved_from(address, notes.get("host", platform.node()), invocations[0].uid)


def _is_local(address: str) -> bool:
    return "://" not in address


def _is_same_place(address: str, other: str) -> bool:
    if address == other:
        return True
    return _is_local(address) and _is_local(other) and os.path.realpath(address) == os.path.realpath(other)


def _has_moved_from(address: str, host: str, uid: str) -> bool:
    """Tell whether the sweep with this uid is certainly gone from `address`, which was written from machine `host`."""
    if _is_local(address) and host != platform.node():  # another machine's folder cannot be seen
        return False
    try:
        return all(invocation.uid != uid for invocation in SweepStore.at(address).history().runs)
    except SweepError:
        return False
