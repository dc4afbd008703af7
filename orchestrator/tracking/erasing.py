"""Takes a sweep out of a tracker, for `sweep delete`."""

import os

from orchestrator.core.errors import SweepError
from orchestrator.core.history import History
from orchestrator.core.redaction import without_password
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking import ownership
from orchestrator.tracking.adapter import Job
from orchestrator.tracking.mlflow.target import IMPATIENT, QUIET
from orchestrator.tracking.targets import Target


def erase(target: Target, store: SweepStore, history: History, experiment: str) -> None:
    """A copy of a sweep leaves the original's runs alone."""
    os.environ.update(QUIET | IMPATIENT | dict(os.environ))
    try:
        with target.write_lock():
            adapter = target.adapter(Job(store.location, store.name, target.uri, "", experiment, {}), lambda **_: None)
            ownership.open_runs(adapter, store, history)
            adapter.erase()
    except Exception as error:
        why = without_password(f"{type(error).__name__}: {error}")[:300]
        raise SweepError(f"{target.title} at {target.shown} cannot delete the runs: {why}") from None
