"""Takes a sweep out of a tracker, for `sweep delete`."""

from orchestrator.core.history import History
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking import ownership
from orchestrator.tracking.adapter import Job, ignore_news
from orchestrator.tracking.direct_use import direct_use
from orchestrator.tracking.targets import KINDS, Target


def erase(target: Target, store: SweepStore, history: History, experiment: str) -> None:
    """Delete a sweep's runs from a tracker, or raise SweepError. A copy of a sweep leaves the original's runs alone."""
    job = Job(store=store.location, name=store.name, uri=target.uri, experiment=experiment, tracker=target.name)
    with direct_use(target, "cannot delete the runs"):
        adapter_class = KINDS[target.name].import_adapter()
        adapter = adapter_class(job, ignore_news)
        ownership.open_runs(adapter, store, history)
        adapter.erase()
