"""Takes a sweep out of a tracker, for `sweep delete`."""

from orchestrator.core.errors import SweepError
from orchestrator.core.history import History
from orchestrator.core.redaction import Redactor, masked, passwords_in, without_password
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking import ownership
from orchestrator.tracking.adapter import Job, ignore_news
from orchestrator.tracking.mlflow.environment import FAIL_FAST, QUIET, set_defaults
from orchestrator.tracking.mlflow.target import require_password
from orchestrator.tracking.targets import KINDS, Target


def erase(target: Target, store: SweepStore, history: History, experiment: str) -> None:
    """Delete a sweep's runs from a tracker, or raise SweepError. A copy of a sweep leaves the original's runs alone."""
    require_password(target.uri)
    set_defaults(QUIET | FAIL_FAST)
    job = Job(store=store.location, name=store.name, uri=target.uri, experiment=experiment, tracker=target.name)
    try:
        with target.write_lock():
            adapter_class = KINDS[target.name].import_adapter()
            adapter = adapter_class(job, ignore_news)
            ownership.open_runs(adapter, store, history)
            adapter.erase()
    except Exception as error:
        reason = without_password(Redactor(masked(passwords_in(target.uri)))(f"{type(error).__name__}: {error}"))[:300]
        raise SweepError(f"{target.title} at {target.shown} cannot delete the runs: {reason}") from None
