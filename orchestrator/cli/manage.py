"""Defines the commands that change a sweep from outside: update, stop, reset, repair and delete."""

import contextlib
from typing import Annotated

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json, trial_option


@app.command()
def update(spec: Sweep, overrides: Overrides = None, json: Json = False) -> None:
    """Hand an edited space, search or limits to the running sweep."""
    from orchestrator.commands import steering
    from orchestrator.core.formatting import printable

    answer = steering.update(spec, overrides or ())
    if json:
        print_json(answer)
        return
    lines = [*answer["changes"], answer["text"]]
    print("\n".join(printable(line) for line in lines), flush=True)
    for warning in answer["warnings"]:
        note(f"Warning: {warning}")


@app.command()
def stop(
    spec: Sweep,
    overrides: Overrides = None,
    trial: Annotated[str | None, trial_option("Cancel only this trial.")] = None,
) -> None:
    """Ask a running sweep to pause, or cancel one trial."""
    from orchestrator.commands import lookup, steering

    # The sweeps that a spec `needs` run before it, so the one to stop may be one of those and not the spec's own.
    running_store = lookup.find_running_stage(spec, overrides or ())
    store = running_store or lookup.find_tracked(spec, overrides or ()).store
    note(steering.pause_sweep(store) if trial is None else steering.cancel_trial(store, trial))


@app.command()
def reset(spec: Sweep, overrides: Overrides = None) -> None:
    """Set a sweep's trials aside under a dated name. Nothing is deleted."""
    from orchestrator.commands import lookup
    from orchestrator.outcomes.proxy_sweeps import rung_stores
    from orchestrator.store.journal import Journal

    store = lookup.find_tracked(spec, overrides or ()).store
    sweeps = [store, *(rung_store for rung_store in rung_stores(store) if rung_store.ledger.exists())]
    with contextlib.ExitStack() as stack:
        for sweep in sweeps:
            # The open journal keeps any driver away, and finishing it compacts the ledger before it moves.
            stack.enter_context(contextlib.closing(Journal(sweep))).finish()
        archive, *_ = [sweep.archive() for sweep in sweeps]
    print(f"The trials of {store.name} are now in {archive.address}")
    note(f"The next run starts afresh. To see them: sweep results {path_argument(archive.address)}")


@app.command()
def repair(spec: Sweep, overrides: Overrides = None) -> None:
    """Make a damaged sweep usable again, with all that is whole. Nothing is deleted."""
    from orchestrator.commands import lookup
    from orchestrator.store.repair import repair as repair_store

    store = lookup.find_store(spec, overrides or ())
    repairs = repair_store(store)
    print("\n".join(repairs) or f"The ledger and the metrics of {store.name} are whole.")


@app.command()
def delete(
    spec: Sweep,
    overrides: Overrides = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Only the weights that lie beyond checkpoints.keep.")
    ] = False,
    store_only: Annotated[bool, typer.Option("--store-only", help="Leave the trackers as they are.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a sweep, or its weights beyond checkpoints.keep, in the trackers too."""
    from orchestrator.commands import lookup
    from orchestrator.commands.delete import WeightsBeyondKeep, WholeSweep
    from orchestrator.core.formatting import printable

    deletion: WholeSweep | WeightsBeyondKeep
    store, tracking = lookup.find_remains(spec, overrides or ())
    if weights:
        deletion = WeightsBeyondKeep(lookup.read_outcome(spec, overrides or ()), tracking, store_only)
    else:
        deletion = WholeSweep(store, tracking, store_only)
    items = deletion.items
    if not items:  # only with --weights, since a whole sweep always lists its own folder
        print(printable(" ".join([f"{store.name} has no weights to free beyond checkpoints.keep.", *deletion.remarks])))
        return
    lines = ["This deletes, for good:", *(f"  {item}" for item in items), *deletion.remarks]
    print("\n".join(printable(line) for line in lines), flush=True)
    if not yes and not _user_confirms():
        note("Nothing was deleted. Answer y, or give --yes.")
        raise typer.Exit(1)
    print(printable(deletion.carry_out()))


def _user_confirms() -> bool:
    """Ask whether to delete. Ctrl-C, or no input at all, means no."""
    try:
        return typer.confirm("Delete?", err=True)
    except typer.Abort:
        return False
