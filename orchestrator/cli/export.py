"""Defines the command export."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import Overrides, Sweep, app, note, path_argument, trial_option
from orchestrator.cli.results import require_trials
from orchestrator.core.errors import SpecError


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
    from orchestrator.api.retraining import retrained_weights
    from orchestrator.commands import lookup
    from orchestrator.core.formatting import printable
    from orchestrator.reporting.export import SPEC, Export

    if retrain and no_weights:
        raise SpecError("Give --retrain or --no-weights, not both.")
    if "://" in to:
        raise SpecError(f"--to takes a local folder, but {to} is an address.")
    outcome = lookup.read_outcome(spec, overrides or ())
    if not trial:  # a trial that is named may lie outside the spec's space
        require_trials(outcome)
    exported = Export(outcome, Path(to), trial)
    weights = None if no_weights else exported.stored_weights(required=not retrain)
    if retrain and exported.saves and not weights:  # retraining helps only if the trial's code can save weights
        note(f"The weights of trial {exported.record.id} are gone. Training it again.")
        with retrained_weights(exported, address) as new_weights:
            exported.write(new_weights)
    else:
        exported.write(weights)
    print(f"Exported trial {exported.record.id} of {outcome.name} to {path_argument(str(exported.folder))}", flush=True)
    for text in exported.notes:
        note(printable(text))
    note(f"To run it again: sweep run {path_argument(str(exported.folder / SPEC))}")
