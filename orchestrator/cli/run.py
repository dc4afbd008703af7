"""plan and run."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Address, Json, Overrides, Spec, app, note, path_argument, print_json
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.results.plan import Plan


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
    from orchestrator.cluster import launch
    from orchestrator.driver.signals import mute_closed_streams
    from orchestrator.results import summary
    from orchestrator.results.chain import Chain

    chain = Chain(spec, overrides or ())
    tracked = chain.spec.settings.tracking.enabled
    outcome = launch.run(chain, address, dashboard=dashboard, refresh=refresh)
    results = outcome.results
    mute_closed_streams()
    if json:
        print_json(results.to_json())
    elif results.records or not chain.stages[1:]:
        print(f"\n{summary.full(results, rows=10)}", flush=True)
    if outcome.busy_share is not None:
        note(f"Trials used {outcome.busy_share:.1%} of the slots' time.")
    if outcome.failure:
        note(outcome.failure)
    if outcome.signal:
        note("Interrupted. The same command continues.")
    elif results.best and not json:
        folder = path_argument(results.store.address)
        commands = [f"results {folder}", f"report {folder} --to report.html"]
        commands += [f"ui {folder}"] * tracked
        note("\n".join(["Next:", *(f"  sweep {command}" for command in commands)]))
    raise typer.Exit(outcome.status)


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
    from orchestrator.results import summary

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
    from orchestrator.cluster import launch
    from orchestrator.core import config
    from orchestrator.core.values import scalar
    from orchestrator.results.chain import Chain

    try:
        seconds = config.seconds(scalar(time))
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
