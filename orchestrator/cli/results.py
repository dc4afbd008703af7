"""results, report and export."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.results.view import Results


@app.command()
def results(
    spec: Sweep,
    overrides: Overrides = None,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print one row for each trial, for a spreadsheet.")] = False,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table for people.")] = 20,
) -> None:
    """Show the ranking and what it says, also during a run."""
    from orchestrator import api
    from orchestrator.results import summary, tabular

    if json and csv:
        raise SpecError("Give --json or --csv, not both.")
    found = api.results(spec, overrides or ())
    if json:
        print_json(found.to_json())
    elif csv:
        sys.stdout.buffer.write(tabular.to_csv(found).encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    else:
        print(summary.full(found, rows), flush=True)
    if outside := _outside(found):
        note(outside)
    raise typer.Exit(0 if found.best else 1)


@app.command()
def report(
    spec: Sweep,
    to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    overrides: Overrides = None,
) -> None:
    """Write one page of plots that works offline, and attach it to the MLflow parent run."""
    from orchestrator import api

    found = _with_trials(api.results(spec, overrides or ()))
    path = found.report(to)
    print(f"Wrote the report of {found.name} to {path_argument(str(path))}", flush=True)
    note(api.attach(path, found.store, found.tracking or api.find(spec, overrides or ())[1]))


@app.command()
def export(
    spec: Sweep,
    to: Annotated[str, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    overrides: Overrides = None,
    trial: Annotated[str | None, typer.Option(metavar="ID", help="This trial, not the winner.")] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train again if the weights are gone.")] = False,
    no_weights: Annotated[bool, typer.Option("--no-weights", help="Only the spec and the provenance.")] = False,
    address: Annotated[str | None, typer.Option(help="The Ray head for --retrain, as for `sweep run`.")] = None,
) -> None:
    """Write the winner's weights, the spec that reproduces them, and their provenance."""
    from orchestrator import api
    from orchestrator.results.export import SPEC, Export
    from orchestrator.results.text import printable

    if retrain and no_weights:
        raise SpecError("Give --retrain or --no-weights, not both.")
    if "://" in to:
        raise SpecError(f"--to takes a local folder, but {to} is an address.")
    found = api.results(spec, overrides or ())
    made = Export(found if trial else _with_trials(found), Path(to), trial)
    weights = None if no_weights else made.stored_weights(required=not retrain)
    if retrain and made.saves and not weights:
        note(f"The weights of trial {made.record.id} are gone. Training it again.")
        with api.retrained(made, address) as weights:
            made.write(weights)
    else:
        made.write(weights)
    print(f"Exported trial {made.record.id} of {found.name} to {path_argument(str(made.folder))}", flush=True)
    for text in made.notes:
        note(printable(text))
    note(f"To run it again: sweep run {path_argument(str(made.folder / SPEC))}")


def _outside(found: "Results") -> str:
    if not (count := len(found.history.trials) - len(found.records)):
        return ""
    how = f" Give the overrides that they ran with, or the folder: {path_argument(found.store.address)}"
    return f"{count:,} more trials in the store lie outside this space." + how * (not found.records)


def _with_trials(found: "Results") -> "Results":
    if not found.records:
        raise SpecError(_outside(found) or f"No sweep has run at {found.store.address}.")
    return found
