"""sync and ui."""

import contextlib
import math
from typing import Annotated

import typer

from orchestrator.cli.common import Overrides, Sweep, app, is_override
from orchestrator.core.errors import SpecError


@app.command()
def sync(spec: Sweep, overrides: Overrides = None) -> None:
    """Bring MLflow, W&B and TensorBoard up to date from the store."""
    from orchestrator import api
    from orchestrator.store.journal import Journal
    from orchestrator.tracking.tracker import PATIENCE_LOCAL, Trackers

    store, tracking = api.find(spec, overrides or ())
    if not (trackers := Trackers(tracking, store)).all:
        raise SpecError("This sweep has `tracking: false`. Add tracking=true to the command.")
    with contextlib.closing(Journal(store)) as journal:
        journal.finish()
        trackers.start()
        behind = trackers.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf)
    for tracker in (x for x in trackers.all if x not in behind):
        runs = store.tracked(tracker.target.name).get("runs", ())
        print(f"{tracker.where} has all {len(runs):,} trials of {store.name}.")
    raise typer.Exit(bool(behind))


@app.command()
def ui(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A spec, a sweep or a store. By default the usual store.")
    ] = None,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow on loopback, and give the address of the sweep's table."""
    from orchestrator import api
    from orchestrator.store.sweeps import SweepStore, sweeps_in
    from orchestrator.tracking.mlflow import ui as server
    from orchestrator.tracking.mlflow.target import target

    overrides = list(overrides or ())
    if spec and api.is_address(spec) and SweepStore.at(spec).ledger.exists():
        store, tracking = api.find(spec, overrides)
        location, stores = store.location, [store]
    else:
        if spec and (api.is_address(spec) or is_override(spec)):
            overrides.insert(0, f"store={spec}" if api.is_address(spec) else spec)
            spec = None
        settings = api.settings_of(spec or api.NO_SPEC, overrides)
        tracking, location = settings.tracking, settings.store_location
        stores = [SweepStore(location, settings.name)] if spec else sweeps_in(location)
    chosen = target(tracking, location)
    if not chosen.has_own_ui:
        server.check(chosen, port)
    if spec and stores and tracking.enabled:
        api.catch_up_mlflow(stores[0], tracking)
    tables = server.tables(chosen, stores, port)
    if chosen.has_own_ui:
        return print("\n".join([f"That MLflow has its own UI: {chosen.shown}", *tables]))
    start = f"Serving {chosen.shown} at http://127.0.0.1:{port} in a few seconds. Ctrl-C ends it."
    print("\n".join([start, *tables]), flush=True)
    return server.serve(chosen, port)
