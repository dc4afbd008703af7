"""Defines the command export."""

from typing import Annotated

import typer

from orchestrator.cli.common import Overrides, Sweep, app, note, path_argument, trial_option
from orchestrator.cli.results import require_trials


@app.command()
def export(
    spec: Sweep,
    overrides: Overrides = None,
    to: Annotated[str | None, typer.Option(metavar="FOLDER", help="A new or empty folder.")] = None,
    register: Annotated[
        str | None, typer.Option(metavar="NAME", help="Register it in MLflow's model registry.")
    ] = None,
    trial: Annotated[str | None, trial_option("This trial, not the winner.")] = None,
    refit: Annotated[bool, typer.Option("--refit", help="Train its settings again, on validation rows too.")] = False,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train again if the weights are gone.")] = False,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Only the spec, the code and the provenance.")
    ] = False,
    address: Annotated[str | None, typer.Option(help="The Ray head for training, as for `sweep run`.")] = None,
) -> None:
    """Write the winner's weights, the spec and the code that reproduce them, and their provenance."""
    from orchestrator.api.exporting import ExportOptions, export_trial
    from orchestrator.commands import lookup
    from orchestrator.core.formatting import printable
    from orchestrator.reporting.export import SPEC

    options = ExportOptions(
        to=to, trial=trial, register=register, refit=refit, retrain=retrain, no_weights=no_weights, address=address
    )
    outcome = lookup.read_outcome(spec, overrides or ())
    if not trial:  # a trial that is named may lie outside the spec's space
        require_trials(outcome)
    exported, version, test_score = export_trial(
        outcome, options, tracking=lambda: lookup.tracking_of(outcome, spec, overrides or ()), say=note
    )

    subject = f"{'the refit of ' if refit else ''}trial {exported.record.id} of {outcome.name}"
    if exported.folder:
        print(f"Exported {subject} to {path_argument(str(exported.folder))}", flush=True)
    if version:
        print(f"{'Registered' if version.is_new else 'Already registered'} {subject} as {version.uri}", flush=True)
    for text in test_score:
        print(printable(text), flush=True)
    for text in exported.notes:
        note(printable(text))
    if version:
        note(f"To load it with mlflow.pyfunc.load_model, set MLFLOW_TRACKING_URI={path_argument(version.tracking_uri)}")
    if exported.folder:
        note(f"To run it again: sweep run {path_argument(str(exported.folder / SPEC))}")
