"""Finds the sweeps in which the rungs of a sweep's `proxy` were searched. They lie beside it in the store."""

from orchestrator.core.proxy import full_size_name
from orchestrator.store.sweeps import SweepStore


def rung_stores(store: SweepStore) -> list[SweepStore]:
    """Return the stores of all rungs that a sweep has ever had, also under earlier versions of its spec."""
    names = sorted(name for name in store.files.folders("") if full_size_name(name) == store.name)
    candidates = (SweepStore(store.location, name, files=store.files) for name in names)
    return [rung_store for rung_store in candidates if rung_store.is_sweep()]


def running_rung(store: SweepStore) -> SweepStore | None:
    """Return the store of the sweep's rung that a driver is running now, or None if there is none."""
    return next((rung_store for rung_store in rung_stores(store) if rung_store.holder()), None)
