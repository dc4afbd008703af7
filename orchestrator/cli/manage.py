"""update, stop, reset, repair and delete: the commands that change a sweep from outside."""

import contextlib
import time
from typing import Annotated

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json, trial_option


@app.command()
def update(spec: Sweep, overrides: Overrides = None, json: Json = False) -> None:
    """Hand an edited space, search or limits to the running sweep."""
    from orchestrator import api
    from orchestrator.core.formatting import printable

    answer = api.update(spec, overrides or ())
    if json:
        return print_json(answer)
    print("\n".join(map(printable, [*answer["changes"], answer["text"]])), flush=True)
    for warning in answer["warnings"]:
        note(f"Warning: {warning}")
    return None


@app.command()
def stop(
    spec: Sweep,
    overrides: Overrides = None,
    trial: Annotated[str | None, trial_option("Cancel only this trial.")] = None,
) -> None:
    """Ask a running sweep to pause, or cancel one trial."""
    from orchestrator import api
    from orchestrator.core.records import StateChange
    from orchestrator.core.trial_record import ENDED
    from orchestrator.store.journal import Journal
    from orchestrator.store.requests import STOP, Requests

    store = api.running(spec, overrides or ()) or api.find(spec, overrides or ())[0]
    if trial is not None:
        record = store.history().find(trial)
        if record.state in ENDED:
            return note(f"Trial {record.id} is already {record.state}.")
        trial = record.id
    if holder := store.holder():
        Requests(store, holder["epoch"]).send(trial or STOP)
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
def delete(
    spec: Sweep,
    overrides: Overrides = None,
    weights: Annotated[bool, typer.Option("--weights", help="Only the weights of trials outside the ranking.")] = False,
    store_only: Annotated[bool, typer.Option("--store-only", help="Leave the trackers as they are.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a sweep, or the weights outside its ranking, in the trackers too."""
    from orchestrator import api
    from orchestrator.commands.delete import OutsideWeights, WholeSweep
    from orchestrator.core.formatting import printable

    deletion: WholeSweep | OutsideWeights
    if weights:
        results = api.results(spec, overrides or ())
        deletion = OutsideWeights(results, results.tracking or api.find(spec, overrides or ())[1], store_only)
    else:
        deletion = WholeSweep(*api.find_remains(spec, overrides or ()), store_only)
    if not (items := deletion.items):
        return print(f"No trial outside the ranking of {deletion.store.name} has weights.")
    print(
        "\n".join(map(printable, ["This deletes, for good:", *(f"  {x}" for x in items), *deletion.remarks])),
        flush=True,
    )
    if not yes and not _agrees():
        note("Nothing was deleted. Answer y, or give --yes.")
        raise typer.Exit(1)
    return print(printable(deletion.carry_out()))


def _agrees() -> bool:
    try:
        return typer.confirm("Delete?", err=True)
    except typer.Abort:  # Ctrl-C, or no input
        return False
