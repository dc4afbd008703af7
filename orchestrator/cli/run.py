"""plan, debug and run."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Address, Json, Overrides, Spec, app, note, path_argument, print_json, trial_option
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.planning.plan import Plan
    from orchestrator.spec.settings import Tracking
    from orchestrator.store.sweeps import SweepStore


@app.command()
def run(
    spec: Spec,
    overrides: Overrides = None,
    address: Address = None,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Start Ray's dashboard with its own cluster.")] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Run the stale trials again, and keep their old results aside.")
    ] = False,
    json: Json = False,
) -> None:
    """Run the trials that the store lacks."""
    from orchestrator.chains.chain import Chain
    from orchestrator.cluster import launch
    from orchestrator.driver.signals import mute_closed_streams
    from orchestrator.reporting import summary

    chain = Chain(spec, overrides or ())
    tracking = chain.spec.settings.tracking
    outcome = launch.run(chain, address, dashboard=dashboard, refresh=refresh)
    results = outcome.results
    mute_closed_streams()
    if json:
        print_json(results.to_json())
    elif results.records or not chain.stages[1:]:
        print(f"\n{summary.full(results, rows=10)}", flush=True)
    if json and outcome.busy_share is not None:  # the summary for people has it
        note(f"Trials used {outcome.busy_share:.1%} of the slots' time.")
    if outcome.failure:
        note(outcome.failure)
    if outcome.signal:
        note("Interrupted. The same command continues.")
    elif results.best and not json:
        note(_next_steps(results.store, tracking))
    raise typer.Exit(outcome.status)


def _next_steps(store: "SweepStore", tracking: "Tracking") -> str:
    from orchestrator.tracking.mlflow import ui
    from orchestrator.tracking.mlflow.target import target

    folder, mlflow = path_argument(store.address), target(tracking, store.location)
    commands = [f"results {folder}", f"show {folder} best", f"report {folder} --to report.html"]
    commands += [f"ui {folder}"] * (tracking.enabled and not mlflow.has_own_ui)
    lead = "In MLflow, " if mlflow.has_own_ui else "While that serves MLflow, "
    tables = [lead + line for line in ui.tables(mlflow, [store])] * tracking.enabled
    return "\n".join(["Next:", *(f"  sweep {command}" for command in commands), *tables])


@app.command()
def debug(
    spec: Spec,
    overrides: Overrides = None,
    trial: Annotated[
        str | None, trial_option("Take this trial's values, or those of `best`. By default the first's.")
    ] = None,
    debugger: Annotated[bool, typer.Option(help="Open pdb after an exception.")] = True,
) -> None:
    """Run one trial in this process, without Ray, and show each metric as it is read."""
    from orchestrator import api
    from orchestrator.chains.chain import Chain
    from orchestrator.commands import debug as debugging

    if api.is_address(spec):
        raise SpecError(f"debug runs today's code and spec, so give the spec, and not the folder {spec}.")
    loaded = Chain(spec, overrides or (), leaders=True).spec
    debugging.run(loaded, debugging.choose(loaded, trial), debugger)


@app.command()
def plan(
    spec: Spec,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Also find a worker's peak memory, from a step on fake tensors.")
    ] = False,
    probe: Annotated[
        str | None, typer.Option(metavar="TIME", help="First run the sweep for this long, such as 2m, to time it.")
    ] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Check a spec, and show what would run and what is done. Writes nothing, unless it probes."""
    from orchestrator import api
    from orchestrator.reporting import summary

    planned = api.plan(spec, overrides or ())
    if probe is not None:
        _probe(planned, spec, overrides or [], probe, address)
        planned = api.plan(spec, overrides or ())
        if planned.estimate is None:
            note("The probe was too short. Its time includes starting Ray and the workers.")
    if dry_run:
        planned.run_dry()
    if json:
        return print_json(planned.to_json())
    print(summary.plan(planned), flush=True)
    for warning in planned.warnings:
        note(f"Warning: {warning}")
    return None


def _probe(planned: "Plan", spec: str, overrides: list[str], time: str, address: str | None) -> None:
    from orchestrator.chains.chain import Chain
    from orchestrator.cluster import launch
    from orchestrator.core import config
    from orchestrator.core.values import parse_scalar

    try:
        seconds = config.parse_seconds(parse_scalar(time))
    except ValueError as error:
        raise SpecError(f"--probe {error}.") from None
    if spec == "-":
        raise SpecError("--probe reads the spec again, so give it as a file.")
    if waits_for := [x.name for x in planned.needs if not x.finished]:
        raise SpecError(f"--probe would first run all of {waits_for[0]}. Probe that sweep's own spec.")
    outcome = launch.run(Chain(spec, [*overrides, f"limits.time={seconds}"]), address)
    if outcome.failure or outcome.signal:
        note(outcome.failure or "Interrupted.")
        raise typer.Exit(outcome.status)
