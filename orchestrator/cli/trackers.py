"""Defines the commands sync and ui."""

import contextlib
import math
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from orchestrator.cli.common import Overrides, Sweep, app, is_override
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.spec.settings import Tracking
    from orchestrator.store.sweeps import SweepStore


@app.command()
def sync(spec: Sweep, overrides: Overrides = None) -> None:
    """Bring MLflow, W&B and TensorBoard up to date from the store."""
    from orchestrator.commands import lookup
    from orchestrator.store.journal import Journal
    from orchestrator.tracking.tracker import PATIENCE_LOCAL, Trackers

    store, tracking = lookup.find_tracked(spec, overrides or ())
    trackers = Trackers(tracking, store)
    if not trackers.all:
        raise SpecError("This sweep has `tracking: false`. Add tracking=true to the command.")
    with contextlib.closing(Journal(store)) as journal:
        journal.finish()
        trackers.start()
        # An endless `backlog` waits for every logged value, for as long as the tracker makes progress.
        still_behind = trackers.finish(journal.count, patience=PATIENCE_LOCAL, backlog=lambda: math.inf)
    for tracker in trackers.all:
        if tracker not in still_behind:
            runs = store.tracked(tracker.target.name).get("runs", ())
            print(f"{tracker.where} has all {len(runs):,} trials of {store.name}.")
    raise typer.Exit(1 if still_behind else 0)


class _Selection(NamedTuple):
    """The sweeps that `sweep ui` was asked to show."""

    location: str  # of their store
    tracking: "Tracking"
    sweeps: list["SweepStore"]
    is_one_sweep: bool  # false if a whole store was meant


@app.command()
def ui(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A spec, a sweep or a store. By default the usual store.")
    ] = None,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow on loopback, and give the address of the sweep's table."""
    from orchestrator.commands import mlflow_sync
    from orchestrator.tracking.mlflow import ui as server
    from orchestrator.tracking.mlflow.target import target

    selection = _select_sweeps(spec, overrides or [])
    mlflow = target(selection.tracking, selection.location)
    if not mlflow.has_own_ui:  # it is no server, so this command will start one
        server.check(mlflow, port)
    if selection.is_one_sweep and selection.tracking.enabled:
        mlflow_sync.catch_up(selection.sweeps[0], selection.tracking)
    tables = server.tables(mlflow, selection.sweeps, port)
    if mlflow.has_own_ui:
        print("\n".join([f"That MLflow has its own UI: {mlflow.shown}", *tables]))
        return
    announcement = f"Serving {mlflow.shown} at http://127.0.0.1:{port} in a few seconds. Ctrl-C ends it."
    print("\n".join([announcement, *tables]), flush=True)
    server.serve(mlflow, port)


def _select_sweeps(argument: str | None, overrides: list[str]) -> _Selection:
    """Return the sweeps that the first argument of `sweep ui` stands for.

    A sweep's folder or a spec selects that one sweep. A store's location selects all its sweeps, and so does an
    override or no argument, for the store that the defaults and the overrides give.
    """
    from orchestrator.commands import lookup
    from orchestrator.store.sweeps import SweepStore, sweeps_in

    if argument and lookup.is_address(argument):
        if SweepStore.at(argument).ledger.exists():
            store, tracking = lookup.find_tracked(argument, overrides)
            return _Selection(location=store.location, tracking=tracking, sweeps=[store], is_one_sweep=True)
        overrides = [f"store={argument}", *overrides]
    elif argument and is_override(argument):
        overrides = [argument, *overrides]
    elif argument:
        store, tracking = lookup.sweep_of(argument, overrides)
        return _Selection(location=store.location, tracking=tracking, sweeps=[store], is_one_sweep=True)
    # A whole store is meant. There is no spec, so a placeholder supplies the default store and tracking.
    settings = lookup.settings_of(lookup.MINIMAL_SPEC, overrides)
    location = settings.store_location
    return _Selection(location=location, tracking=settings.tracking, sweeps=sweeps_in(location), is_one_sweep=False)
