"""results, fit, report and export."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json, trial_option
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.outcomes.sweep_outcome import SweepOutcome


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
    from orchestrator.reporting import summary, tabular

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
def fit(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A spec, a sweep's folder or address, or a CSV file.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, or for a file the rows to keep.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="KEY", help="The key, metric or column with the size.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="KEY", help="The one with the amount of training.")] = None,
    score: Annotated[str | None, typer.Option(metavar="KEY", help="The loss. By default the objective.")] = None,
    tuned: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A setting to fit a law for. By default a sweep's own.")
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="SIZE,TOKENS", help="Predict there, as in 13B,260B.")] = None,
    compute: Annotated[str | None, typer.Option(metavar="FLOPS", help="Find the best size for this budget.")] = None,
    json: Json = False,
) -> None:
    """Fit scaling laws to a sweep or a table, and predict a larger run."""
    from orchestrator import api
    from orchestrator.analysis.scaling.ladder import amount
    from orchestrator.reporting import summary

    place, flops = [amount(text) or 0.0 for text in (at or "").split(",")], amount(compute)
    if at is not None and (len(place) != 2 or not all(place)):
        raise SpecError(f"--at takes a size and its tokens, such as 13B,260B or 1.3e10,2.6e11, not {at}.")
    if compute is not None and not flops:
        raise SpecError(f"--compute takes a number of FLOPs, such as 1e21, not {compute}.")
    keys: dict[str, Any] = {"size": size, "tokens": tokens, "score": score, "tuned": tuned or None}
    found = api.fit(source, overrides or (), **keys, at=(place[0], place[1]) if at else None, compute=flops)
    if json:
        return print_json(found.to_json())
    return print(summary.fit(found, rows=40), flush=True)


@app.command()
def report(
    spec: Sweep,
    to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    overrides: Overrides = None,
) -> None:
    """Write one page of plots that works offline, and attach it to the MLflow parent run."""
    from orchestrator import api
    from orchestrator.reporting.report import page

    found = _with_trials(api.results(spec, overrides or ()))
    path = page.write(found, to)
    print(f"Wrote the report of {found.name} to {path_argument(str(path))}", flush=True)
    note(api.attach(path, found.store, found.tracking or api.find(spec, overrides or ())[1]))


@app.command()
def export(
    spec: Sweep,
    to: Annotated[str, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    overrides: Overrides = None,
    trial: Annotated[str | None, trial_option("This trial, not the winner.")] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train again if the weights are gone.")] = False,
    no_weights: Annotated[bool, typer.Option("--no-weights", help="Only the spec and the provenance.")] = False,
    address: Annotated[str | None, typer.Option(help="The Ray head for --retrain, as for `sweep run`.")] = None,
) -> None:
    """Write the winner's weights, the spec that reproduces them, and their provenance."""
    from orchestrator import api
    from orchestrator.core.formatting import printable
    from orchestrator.reporting.export import SPEC, Export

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


def _outside(found: "SweepOutcome") -> str:
    if not (count := len(found.history.trials) - len(found.records)):
        return ""
    how = f" Give the overrides that they ran with, or the folder: {path_argument(found.store.address)}"
    return f"{count:,} more trials in the store lie outside this space." + how * (not found.records)


def _with_trials(found: "SweepOutcome") -> "SweepOutcome":
    if not found.records:
        text = _outside(found) or f"No sweep has run at {found.store.address}."
        raise SpecError("\n".join([text, *found.spec_warnings]))
    return found
