"""Defines the commands run, debug and plan."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Address, Json, Overrides, Spec, app, note, path_argument, print_json, trial_option
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.api.plan_object import Plan
    from orchestrator.spec.settings import Tracking
    from orchestrator.store.sweeps import SweepStore


@app.command()
def run(
    spec: Spec,
    overrides: Overrides = None,
    address: Address = None,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Start Ray's dashboard with its own cluster.")] = False,
    refresh: Annotated[
        bool, typer.Option(help="Run stale trials again, and keep their old results aside. Or leave them stale.")
    ] = True,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Vouch that what changed cannot matter, and keep the stale trials.")
    ] = False,
    json: Json = False,
) -> None:
    """Run the trials that the store lacks."""
    from orchestrator.chains.chain import Chain
    from orchestrator.cluster import launch
    from orchestrator.driver.signals import mute_closed_streams
    from orchestrator.driver.stale_trials import OnStale
    from orchestrator.reporting import documents, summary

    on_stale = OnStale.from_options(refresh, accept_changes)
    chain = Chain(spec, overrides or ())
    tracking = chain.spec.settings.tracking
    ending = launch.run(chain, address, dashboard=dashboard, on_stale=on_stale)
    outcome = ending.results
    mute_closed_streams()
    # A chain is this sweep and the sweeps that it `needs`, which run first. If it ends in those, nothing is ranked yet.
    is_chain_that_ended_early = len(chain.stages) > 1 and not outcome.records
    if json:
        print_json(documents.results_document(outcome))
        if ending.busy_share is not None:  # without --json, the summary says this
            note(f"Trials used {ending.busy_share:.1%} of the slots' time.")
    elif not is_chain_that_ended_early:
        print(f"\n{summary.full(outcome, rows=10)}", flush=True)
    if ending.failure:
        note(ending.failure)
    if ending.signal:
        note("Interrupted. The same command continues.")
    elif outcome.best and not json:
        note(_next_steps(outcome.store, tracking))
    raise typer.Exit(ending.status)


def _next_steps(store: "SweepStore", tracking: "Tracking") -> str:
    """Return the commands, and the address in MLflow, with which to look at a finished sweep."""
    from orchestrator.tracking.mlflow import ui
    from orchestrator.tracking.mlflow.target import target

    folder = path_argument(store.address)
    lines = [
        "Next:",
        f"  sweep results {folder}",
        f"  sweep show {folder} best",
        f"  sweep report {folder} --to report.html",
    ]
    if tracking.enabled:
        mlflow = target(tracking, store.location)
        table_links = ui.tables(mlflow, [store])  # at most one line, "NAME, best first: URL"
        if mlflow.has_own_ui:
            lines += [f"In MLflow, {link}" for link in table_links]
        else:  # there is no server, so the link works only while `sweep ui` runs
            lines.append(f"  sweep ui {folder}")
            lines += [f"While that serves MLflow, {link}" for link in table_links]
    return "\n".join(lines)


@app.command()
def debug(
    spec: Spec,
    overrides: Overrides = None,
    trial: Annotated[
        str | None, trial_option("Take this trial's values, or those of `best`. By default the first's.")
    ] = None,
    evaluation: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Train nothing, and run this evaluation on the weights of --trial or `best`."
        ),
    ] = None,
    debugger: Annotated[bool, typer.Option(help="Open pdb after an exception.")] = True,
) -> None:
    """Run one trial in this process, without Ray, and show each metric as it is read."""
    from orchestrator.chains.chain import Chain
    from orchestrator.commands import debug as debugging
    from orchestrator.commands import lookup

    if lookup.is_address(spec):
        raise SpecError(f"debug runs today's code and spec, so give the spec, and not the folder {spec}.")
    # With `leaders`, an unfinished sweep that this spec `needs` supplies the values of its best trial so far.
    loaded = Chain(spec, overrides or (), leaders=True).spec
    if evaluation is None:
        debugging.run(loaded, debugging.choose(loaded, trial), debugger)
    else:
        debugging.run_evaluation(loaded, trial or "best", evaluation, debugger)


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
    from orchestrator.planning.summary import plan_summary

    planned = api.plan(spec, overrides or ())
    if probe is not None:
        _probe(planned, spec, overrides or [], probe, address)
        planned = api.plan(spec, overrides or ())  # again, with the times of the probe's trials
        if planned.estimate is None:
            note("The probe was too short. Its time includes starting Ray and the workers.")
    if dry_run:
        planned.details.run_dry()
    if json:
        print_json(planned.to_json())
        return
    print(plan_summary(planned.details), flush=True)
    for warning in planned.warnings:
        note(f"Warning: {warning}")


def _probe(planned: "Plan", spec: str, overrides: list[str], time: str, address: str | None) -> None:
    """Run the sweep for a short time, so that the plan has trials to base its estimate on.

    `time` is the text of `--probe`, such as `2m`. This is a real run, whose trials are stored. If it fails or is
    interrupted, the command exits.
    """
    from orchestrator.chains.chain import Chain
    from orchestrator.cluster import launch
    from orchestrator.core.config import parse_seconds
    from orchestrator.core.values import parse_scalar

    try:
        seconds = parse_seconds(parse_scalar(time))
    except ValueError as error:
        raise SpecError(f"--probe {error}.") from None
    if spec == "-":
        raise SpecError("--probe reads the spec again, so give it as a file.")
    for needed in planned.needs:
        if not needed.finished:
            raise SpecError(f"--probe would first run all of {needed.name}. Probe that sweep's own spec.")
    ending = launch.run(Chain(spec, [*overrides, f"limits.time={seconds}"]), address)
    if ending.failure or ending.signal:
        note(ending.failure or "Interrupted.")
        raise typer.Exit(ending.status)
