"""Does the work of `sweep update` and `sweep stop`, which reach a running driver through its store."""

import contextlib
import time
from typing import Any

from orchestrator.chains.chain import Chain
from orchestrator.commands import lookup
from orchestrator.core.errors import SpecError
from orchestrator.core.records import StateChange
from orchestrator.core.trial_record import ENDED
from orchestrator.outcomes.proxy_sweeps import running_rung
from orchestrator.spec import edits
from orchestrator.spec.merging import Overrides, Source, read_document
from orchestrator.store.journal import Journal
from orchestrator.store.requests import STOP, Requests
from orchestrator.store.sweeps import SweepStore


def update(source: Source, overrides: Overrides = ()) -> dict[str, Any]:
    """Hand an edit to the running sweep, and return the driver's `text`, `changes` and `warnings`.

    With a sweep's folder, the edit is just the overrides. With a spec, it is the whole spec as it reads now. If that
    spec needs other sweeps to run first, only the sweep that is running is edited. Raises SpecError if the sweep is
    not running or refuses the edit.
    """
    if lookup.is_address(source):
        store = lookup.find_store(source)
        document = read_document({}, overrides)
        if document.problems or not document.overrides:
            raise SpecError(document.problems or "With a sweep's folder, give the keys to change, as KEY=VALUE.")
        return _send_edit(running_rung(store) or store, edits.of_overrides(document.overrides))

    chain = Chain(source, overrides)
    last_stage = chain.stages[-1]
    running = chain.running()
    if running:
        stage, store = running
    else:
        stage = last_stage
        store = chain.stores().get(stage) or lookup.find_store(source, overrides)
    if stage.document.problems:
        raise SpecError(stage.document.problems)
    answer = _send_edit(store, edits.of_document(stage.document))
    if stage is not last_stage:
        answer["warnings"].append(f"Only {store.name} is updated, since it runs now. The sweeps after it are not.")
    return answer


def _send_edit(store: SweepStore, edit: bytes) -> dict[str, Any]:
    """Send an edit to the sweep's driver, and wait for its answer. Raises SpecError unless it is accepted."""
    holder = store.holder()
    if not holder:
        raise SpecError(f"{store.name} is not running at {store.address}. `sweep run` takes an edited spec too.")
    answer = Requests(store, holder["epoch"]).update(edit)
    if "refusal" in answer:
        raise SpecError(f"{answer['refusal']}\nThe update is refused, and {store.name} goes on as it was.")
    return answer


def pause_sweep(store: SweepStore) -> str:
    """Ask the sweep's driver to pause all trials and exit. Return a sentence that says what was done."""
    holder = store.holder()
    if not holder:
        return f"{store.name} is not running."
    Requests(store, holder["epoch"]).send(STOP)
    return f"Asked {store.name} to pause."


def cancel_trial(store: SweepStore, id_prefix: str) -> str:
    """Cancel one trial, through the driver if the sweep is running. Return a sentence that says what was done."""
    trial = store.history().find(id_prefix)
    if trial.state in ENDED:
        return f"Trial {trial.id} is already {trial.state}."
    holder = store.holder()
    if holder:
        Requests(store, holder["epoch"]).send(trial.id)
        return f"Asked {store.name} to cancel {trial.id}."
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(StateChange(id=trial.id, state="cancelled", reason="request", time=time.time()))
        journal.finish()
    return f"Cancelled {trial.id}."
