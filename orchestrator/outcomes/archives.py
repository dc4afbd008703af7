"""Finds a sweep's archives: the sweeps with dated names that hold what its stale trials did before they ran again."""

import re

from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.core.history import History
from orchestrator.store.sweeps import SweepStore


def is_dated_name(name: str, sweep: str) -> bool:
    """Tell whether a name is a sweep's with a date and time, as an archive or `sweep reset` gives it."""
    return re.fullmatch(rf"{re.escape(sweep)}\.\d{{8}}-[\d-]+", name) is not None


def archive_names(sweep: str, history: History) -> list[str]:
    """Return the names of a sweep's archives, oldest first. Some may have been deleted since.

    A copy of a sweep under another name has none, although its ledger names those of the original.
    """
    names = {name for record in history.trials.values() for name in record.archived_sweeps}
    return sorted(name for name in names if is_dated_name(name, sweep))


def read_archives(store: SweepStore, history: History) -> dict[str, History]:
    """Return the history of each of a sweep's archives that exists and can be read, by name and oldest first."""
    archives = {}
    for name in archive_names(store.name, history):
        try:
            archived = SweepStore(store.location, name).history()
        except (StoreDamaged, SpecError):
            continue
        if archived.runs:
            archives[name] = archived
    return archives
