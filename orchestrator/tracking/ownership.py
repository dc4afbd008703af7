"""Finds a sweep's own runs in a tracker. A copy has the same uid as its original, and must leave those runs alone."""

import os
import platform

from orchestrator.core.errors import SweepError
from orchestrator.core.history import History
from orchestrator.core.values import digest
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Adapter, TrackedRun


def open_runs(adapter: Adapter, store: SweepStore, history: History) -> tuple[str, dict[str, TrackedRun]]:
    """Gives the uid that they have there too."""
    first = history.runs[0]
    uid = store.tracked(adapter.name).get("uid", first.uid)
    while True:
        runs = adapter.open(uid, first.time)
        address, host = runs[""].synced.get("store"), runs[""].synced.get("host") or first.host
        if not address or _same_place(address, store.address) or _has_left(address, host, first.uid):
            return uid, runs
        uid = digest([uid, store.address], 32)


def _same_place(one: str, other: str) -> bool:
    return one == other or ("://" not in one + other and os.path.realpath(one) == os.path.realpath(other))


def _has_left(address: str, host: str, uid: str) -> bool:
    """Whether the sweep is known to be there no more, and so was moved. Another machine's folder cannot be seen."""
    if "://" not in address and host != platform.node():
        return False
    try:
        return all(run.uid != uid for run in SweepStore.at(address).history().runs)
    except SweepError:
        return False
