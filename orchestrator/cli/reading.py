"""results, report and export."""

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json


@app.command()
def results(spec: Sweep, overrides: Overrides = None, json: Json = False) -> None:
    """Show the ranking, also during a run."""
    from orchestrator import api
    from orchestrator.results import summary

    found = api.results(spec, overrides or ())
    if json:
        print_json(found.to_json())
    else:
        print(f"{summary.ranking(found)}\n\n{summary.winner(found)}", flush=True)
    if outside := len(found.history.trials) - len(found.records):
        how = f"Give the overrides that they ran with, or the folder: {path_argument(found.store.address)}"
        note(f"{outside:,} more trials in the store lie outside this space. " + how * (not found.records))
    raise typer.Exit(0 if found.best else 1)
