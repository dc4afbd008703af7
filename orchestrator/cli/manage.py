"""stop, reset, repair, sync and ui."""

import contextlib
import math
import time
from typing import Annotated

import typer

from orchestrator.cli.common import Overrides, Sweep, app, note, path_argument
from orchestrator.core.errors import SpecError


@app.command()
def stop(
    spec: Sweep,
    overrides: Overrides = None,
    trial: Annotated[str | None, typer.Option(metavar="ID", help="Cancel only this trial.")] = None,
) -> None:
    """Ask a running sweep to pause, or cancel one trial."""
    from orchestrator import api
    from orchestrator.core.history import ENDED
    from orchestrator.core.records import StateChange
    from orchestrator.store.journal import Journal

    store = api.running(spec, overrides or ()) or api.find(spec, overrides or ())[0]
    if trial is not None:
        record = store.history().find(trial)
        if record.state in ENDED:
            return note(f"Trial {record.id} is already {record.state}.")
        trial = record.id
    if holder := store.holder():
        store.request(holder["epoch"], trial)
        return note(f"Asked {store.name} to {f'cancel {trial}' if trial else 'pause'}.")
    if trial is None:
        return note(f"{store.name} is not running.")
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(StateChange(trial, "cancelled", "request", time=time.time()))
        journal.finish()
    return note(f"Cancelled {trial}.")


@app.command()
def reset(spec: Sweep, overrides: Overrides = None) -> None:
    """Set a sweep's trials aside under a dated name. Nothing is deleted."""
    from orchestrator import api
    from orchestrator.store.journal import Journal

    store, _ = api.find(spec, overrides or ())
    with contextlib.closing(Journal(store)) as journal:
        journal.finish()
        aside = store.set_aside()
    print(f"The trials of {store.name} are now in {aside.address}")
    note(f"The next run starts afresh. To see them: sweep results {path_argument(aside.address)}")


@app.command()
def repair(spec: Sweep, overrides: Overrides = None) -> None:
    """Make a damaged sweep usable again, with all that is whole. Nothing is deleted."""
    from orchestrator import api
    from orchestrator.store import repair as repairing

    store = api.locate(spec, overrides or ())
    print("\n".join(repairing.repair(store)) or f"The ledger and the metrics of {store.name} are whole.")


@app.command()
def sync(spec: Sweep, overrides: Overrides = None) -> None:
    """Bring MLflow up to date from the store, also into an empty database."""
    from orchestrator import api
    from orchestrator.store.journal import Journal
    from orchestrator.tracking.tracker import PATIENCE_LOCAL, Tracker

    store, tracking = api.find(spec, overrides or ())
    if not tracking.enabled:
        raise SpecError("This sweep has `tracking: false`. Add tracking=true to the command.")
    with contextlib.closing(Journal(store)) as journal:
        journal.finish()
        tracker = Tracker(tracking, store)
        tracker.start()
        if not tracker.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf):
            raise typer.Exit(1)
    print(f"MLflow at {tracker.address} has all {len(store.tracked().get('runs', ())):,} trials of {store.name}.")


@app.command()
def ui(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A spec, a sweep or a store. By default the usual store.")
    ] = None,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = 5000,
) -> None:
    """Serve the MLflow UI on loopback."""
    from orchestrator import api
    from orchestrator.store.sweeps import SweepStore
    from orchestrator.tracking.mlflow import ui as server
    from orchestrator.tracking.mlflow.target import target

    overrides = list(overrides or ())
    if spec and api.is_address(spec) and SweepStore.at(spec).ledger.exists():
        store, tracking = api.find(spec, overrides)
        chosen = target(tracking, store.location)
    else:
        if spec and (api.is_address(spec) or spec.startswith(("store=", "tracking."))):
            overrides.insert(0, f"store={spec}" if api.is_address(spec) else spec)
            spec = None
        settings = api.settings_of(spec or {"name": "any", "recipe": "function"}, overrides)
        chosen = target(settings.tracking, settings.store_location)
    if chosen.uri.startswith(("http", "databricks")):
        return print(f"That MLflow has its own UI: {chosen.shown}")
    server.check(chosen, port)
    print(f"Serving {chosen.shown} at http://127.0.0.1:{port} in a few seconds. Ctrl-C ends it.", flush=True)
    server.serve(chosen, port)
