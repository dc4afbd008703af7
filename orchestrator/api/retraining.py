"""Trains a stored trial again, for `sweep export --retrain`."""

import contextlib
from collections.abc import Iterator

from orchestrator.api.functions import run
from orchestrator.core.records import Pin
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.export import Export
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore


@contextlib.contextmanager
def retrained_weights(export: Export, address: str | None = None) -> Iterator[Weights]:
    """Train the exported trial again, and give its new weights to the block.

    It runs in a store of its own inside the sweep's folder, which every worker can reach. That store is deleted after
    the block. After an interrupt it stays, and the next call goes on from it.
    """
    sweep_store = export.outcome.store
    folder = f"{sweep_store.name}/retraining/{export.record.id}"
    scratch_store = SweepStore(sweep_store.files.address(folder), "retraining")
    spec = export.retraining_spec(scratch_store)
    with contextlib.closing(Journal(scratch_store)) as journal:  # the same commits on the hub must be used again
        for name, commit in export.outcome.history.pins.items() - journal.history.pins.items():
            journal.emit(Pin(name=name, of="", commit=commit))
        journal.flush()
    yield export.retrained_weights(run(spec, address=address).outcome)
    sweep_store.files.delete(folder)
