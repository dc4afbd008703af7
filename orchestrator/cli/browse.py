"""Defines the commands that look around a store: list, show, logs and compare."""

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
    from orchestrator.commands import lookup
    from orchestrator.reporting import listing

    location = lookup.store_location(store)
    sweeps = listing.sweeps(location)
    if json:
        print_json({"store": location, "sweeps": sweeps})
        return
    print(listing.text(sweeps) if sweeps else f"No sweep has run in {location}.", flush=True)
    for sweep in sweeps:
        if sweep["error"]:
            note(sweep["error"])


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

    outcome = _read_outcome(spec, overrides)
    record = outcome.find(trial)
    if json:
        print_json(one_trial.details(outcome, record))
    else:
        print(one_trial.text(outcome, record, rows), flush=True)


@app.command()
def logs(
    spec: Sweep,
    trial: TrialName,
    overrides: Overrides = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the trial ends.")] = False,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="Which of the trial's workers.")] = 0,
    evaluation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print what this evaluation of the trial's weights has printed.")
    ] = None,
) -> None:
    """Print what a trial has printed."""
    from orchestrator.commands import lookup
    from orchestrator.reporting import one_trial

    outcome = _read_outcome(spec, overrides)
    record = outcome.find(trial)
    workers = int(record.resource("workers"))
    if rank >= workers:
        raise SpecError(f"--rank is {rank}, but the ranks of trial {record.id} end at {workers - 1}.")
    if evaluation is not None:
        lookup.require_evaluation(evaluation, outcome.evaluations)
    has_output = False
    for data in one_trial.output(outcome.store, record.id, rank, follow, evaluation):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        has_output = True
    if not has_output:
        where = f" on rank {rank}" if workers > 1 else ""
        subject = f"The evaluation {evaluation} of trial" if evaluation else "Trial"
        note(f"{subject} {record.id} has printed nothing{where}.")
    if evaluation:
        return
    command = f"sweep logs {path_argument(outcome.store.address)}"
    if record.origin:  # it started from the checkpoint of another trial, the donor
        note(
            f"Its first {record.shared_steps:,} steps were trained by another trial: {command} {record.origin['donor']}"
        )
    for name in record.evaluations:
        note(f"Its evaluation {name} has a log of its own: {command} {record.id} --evaluation {name}")


@app.command()
def compare(
    words: Annotated[
        list[str],
        typer.Argument(metavar="SPEC SPEC... [KEY=VALUE]...", help="Specs or sweeps' folders. Overrides are for all."),
    ],
    json: Json = False,
) -> None:
    """Show what differs between sweeps, and their winners side by side."""
    from orchestrator.commands import lookup
    from orchestrator.reporting.comparison import Comparison

    overrides = [word for word in words if is_override(word)]
    sources = [word for word in words if not is_override(word)]
    if len(sources) < 2:
        raise SpecError("Give at least two sweeps to compare. `sweep list` shows them.")
    outcomes = []
    for source in sources:
        own_overrides = () if lookup.is_address(source) else overrides  # a folder has no spec to override
        outcomes.append(lookup.read_outcome_or_latest_run(source, own_overrides))
    comparison = Comparison(outcomes)
    if json:
        print_json(comparison.to_json())
    else:
        print(comparison.text(), flush=True)


def _read_outcome(spec: str, overrides: list[str] | None) -> "SweepOutcome":
    """Return the spec's stored trials. If it has none, say so, and return those of the sweep's latest run."""
    from orchestrator.commands import lookup

    outcome = lookup.read_outcome_or_latest_run(spec, overrides or ())
    if lookup.FROM_LATEST_RUN in outcome.spec_warnings:
        note(lookup.FROM_LATEST_RUN)
    return outcome
