"""Writes a sweep that is not running to MLflow, for `sweep report` and `sweep ui`."""

import contextlib
from pathlib import Path

from orchestrator.core.errors import SweepError
from orchestrator.spec.settings import Tracking
from orchestrator.store.claim import Claim
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import target
from orchestrator.tracking.tracker import Tracker


def attach(path: Path, store: SweepStore, tracking: Tracking) -> str:
    """Add a file to the sweep's parent run in MLflow. Return a sentence that says so, or says why not."""
    if not tracking.enabled:
        return "It is not attached to MLflow, since this sweep has `tracking: false`."
    if store.holder():
        return "It is not attached to MLflow, since the sweep is running. Repeat the command when it has ended."
    try:
        is_written = _write(store, tracking, str(path))
    except SweepError as error:
        return f"It is not attached to MLflow. {error}"
    if not is_written:
        return "It is not attached to MLflow. Repeat the command when the server is back."
    return f"It is attached to the parent run in MLflow at {target(tracking, store.location).shown}"


def catch_up(store: SweepStore, tracking: Tracking) -> None:
    """Bring MLflow up to date before its table is opened.

    Errors are ignored, since the UI works without this, as it must on a store that cannot be written to.
    """
    with contextlib.suppress(SweepError):
        tracker = _tracker(store, tracking)
        if store.is_sweep() and not store.holder() and not tracker.is_up_to_date(store.history().count):
            _write(store, tracking)


def _write(store: SweepStore, tracking: Tracking, *attachments: str) -> bool:
    """Write the sweep and any attachments to MLflow, and tell whether they arrived. Logged values are not waited for.

    This takes the sweep's claim, the lock that a driver holds, so that MLflow has only one writer. It leaves the ledger
    as it is.
    """
    claim = Claim(store.files, store.claims, after=store.ledger.last_epoch())
    try:
        tracker = _tracker(store, tracking)
        tracker.start(*attachments)
        return tracker.finish(store.history().count, backlog=lambda: 0)
    finally:
        claim.release()


def _tracker(store: SweepStore, tracking: Tracking) -> Tracker:
    return Tracker(target(tracking, store.location), tracking, store)
