"""list, show, logs and compare: the commands that look around a store."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, TrialName, app, is_override, note, path_argument, print_json
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.outcomes.sweep_outcome import SweepOutcome


@app.command("list")
def list_sweeps(
    store: Annotated[
        str | None, typer.Argument(metavar="[STORE]", help="A folder or an s3:// address. By default the usual store.")
    ] = None,
    json: Json = False,
) -> None:
    """List every sweep of a store, with its state, best score, compute and disk use."""
    from orchestrator import api
    from orchestrator.reporting import listing

    location = api.store_location(store)
    rows = listing.sweeps(location)
    if json:
        return print_json({"store": location, "sweeps": rows})
    print(listing.text(rows) if rows else f"No sweep has run in {location}.", flush=True)
    for error in filter(None, (row["error"] for row in rows)):
        note(error)
    return None


@app.command()
def show(
    spec: Sweep,
    trial: TrialName,
    overrides: Overrides = None,
    json: Json = False,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Reports in the table for people.")] = 20,
) -> None:
    """Show one trial: its score, curve, configuration, files and error."""
    from orchestrator.reporting import one_trial

    results = _results(spec, overrides)
    record = results.find(trial)
    if json:
        return print_json(one_trial.details(results, record))
    return print(one_trial.text(results, record, rows), flush=True)


@app.command()
def logs(
    spec: Sweep,
    trial: TrialName,
    overrides: Overrides = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the trial ends.")] = False,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="Which of the trial's workers.")] = 0,
) -> None:
    """Print what a trial has printed."""
    from orchestrator.reporting import one_trial

    results = _results(spec, overrides)
    record, printed = results.find(trial), False
    if rank >= (workers := int(record.resource("workers"))):
        raise SpecError(f"--rank is {rank}, but the ranks of trial {record.id} end at {workers - 1}.")
    for data in one_trial.output(results.store, record.id, rank, follow):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        printed = True
    if not printed:
        note(f"Trial {record.id} has printed nothing{f' on rank {rank}' * (workers > 1)}.")
    if record.origin:
        donor = f"sweep logs {path_argument(results.store.address)} {record.origin['donor']}"
        note(f"Its first {record.shared_steps:,} steps were trained by another trial: {donor}")


@app.command()
def compare(
    words: Annotated[
        list[str],
        typer.Argument(metavar="SPEC SPEC... [KEY=VALUE]...", help="Specs or sweeps' folders. Overrides are for all."),
    ],
    json: Json = False,
) -> None:
    """Show what differs between sweeps, and their winners side by side."""
    from orchestrator import api
    from orchestrator.reporting.comparison import Comparison

    overrides, specs = [x for x in words if is_override(x)], [x for x in words if not is_override(x)]
    if len(specs) < 2:
        raise SpecError("Give at least two sweeps to compare. `sweep list` shows them.")
    found = [api.results_of_any_run(spec, () if api.is_address(spec) else overrides) for spec in specs]
    if json:
        return print_json(Comparison(found).to_json())
    return print(Comparison(found).text(), flush=True)


def _results(spec: str, overrides: list[str] | None) -> "SweepOutcome":
    from orchestrator import api

    found = api.results_of_any_run(spec, overrides or ())
    if api.LATEST_RUN in found.spec_warnings:
        note(api.LATEST_RUN)
    return found
