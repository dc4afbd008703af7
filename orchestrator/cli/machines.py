"""Defines the commands about where a sweep runs: doctor and slurm."""

import itertools
import sys
import textwrap
from typing import Annotated

import typer

from orchestrator.cli.common import Address, Json, Overrides, Spec, app, is_override, note, print_json
from orchestrator.core.errors import SpecError

# The widths of the first two columns that `doctor` prints.
STATUS_WIDTH = 9
NAME_WIDTH = 12


@app.command()
def doctor(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="Try this spec's store, tracker and resources.")
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Try this machine or cluster, the store and the tracker, in about a minute."""
    from orchestrator.commands.doctor.run import run_checks

    if spec and is_override(spec):  # the spec is optional, so the first word may already be an override
        overrides = [spec, *(overrides or ())]
        spec = None
    real_stdout = sys.stdout  # while Ray is connected, `sys.stdout` leads to standard error
    finished_checks = []
    for check in run_checks(spec, overrides or (), address):
        finished_checks.append(check)
        if not json:
            text = f"{check.detail}\n{check.advice}".strip()
            indented = textwrap.indent(text, " " * (STATUS_WIDTH + NAME_WIDTH)).lstrip()
            print(f"{check.status:<{STATUS_WIDTH}}{check.name:<{NAME_WIDTH}}{indented}", file=real_stdout, flush=True)
    is_healthy = all(check.status != "failed" for check in finished_checks)
    if json:
        print_json({"ok": is_healthy, "checks": [check._asdict() for check in finished_checks]})
    raise typer.Exit(0 if is_healthy else 1)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def slurm(
    spec: Spec,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]... [SBATCH_OPTION]...", help="Overrides, and then options for sbatch."),
    ] = None,
) -> None:
    """Print a batch script that runs the sweep, and requeues itself before the time limit."""
    from orchestrator.chains.chain import Chain
    from orchestrator.commands.slurm import script

    if spec == "-":
        raise SpecError("Each job reads the spec again, so it cannot come from standard input. Save it as a file.")
    if spec.startswith("-"):
        raise SpecError(f"Options for sbatch go after the spec: sweep slurm SPEC {spec}")
    words = words or []
    overrides = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    sbatch_options = words[len(overrides) :]
    chain = Chain(spec, overrides)
    loaded = chain.spec
    if loaded.blockers:
        raise SpecError(loaded.blockers)
    chain.require_own_sweeps()
    text = script(loaded, [spec, *overrides], sbatch_options)
    for warning in loaded.warnings:
        note(f"Warning: {warning}")
    print(text, end="")
