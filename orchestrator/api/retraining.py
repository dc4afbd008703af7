"""Trains a stored trial again, for `sweep export --retrain` and `--refit`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrator.api.running import run_to_end
from orchestrator.core.records import Pin
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.export import Export
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore


@contextlib.contextmanager
def retrained_weights(export: Export, address: str | None = None) -> Iterator[Weights]:
    """Train the exported trial again, and give its new weights to the block.

    The trial runs in a scratch store inside the sweep's folder, since every worker can reach that folder. The scratch
    store is deleted when the block ends normally. After an interrupt or an error it stays, and the next call resumes
    from it. `address` is that of the Ray cluster, as for `run`.
    """
    sweep_store = export.outcome.store
    folder = f"{sweep_store.name}/retraining/{export.scratch_name}"
    scratch_store = SweepStore(sweep_store.files.address(folder), "retraining")
    with tempfile.TemporaryDirectory(prefix="sweep-code-") as code_folder:
        spec = export.retraining_spec(scratch_store, Path(code_folder))
        _copy_pins(export, scratch_store)
        weights = export.retrained_weights(run_to_end(spec, address=address))
    yield weights
    sweep_store.files.delete(folder)


def _copy_pins(export: Export, scratch_store: SweepStore) -> None:
    """Give the retraining the sweep's pins, unless an earlier call has done so.

    A pin fixes a model or dataset of the Hugging Face Hub at one commit. With them, the retraining loads what the trial
    loaded, even if the repository has changed since.
    """
    with contextlib.closing(Journal(scratch_store)) as journal:
        missing_pins = export.outcome.history.pins.items() - journal.history.pins.items()
        for name, commit in missing_pins:
            journal.emit(Pin(name=name, of="", commit=commit))  # the history keeps no repository name for `of`
        journal.flush()
