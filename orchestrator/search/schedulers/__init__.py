"""Schedulers decide which trials go on. Each rebuilds all that it knows from the ledger."""

import pkgutil

from orchestrator.search.schedulers.base import Scheduler
from orchestrator.spec import methods


def load(options: methods.Scheduler) -> type[Scheduler]:
    """Import and return the class of the scheduler that the spec names. Only `auto` needs NumPy and SciPy."""
    return pkgutil.resolve_name(f"{__name__}.{options.kind.implementation}")
