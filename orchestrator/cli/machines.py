"""doctor and slurm: the commands about where a sweep runs."""

import itertools
import sys
import textwrap
from typing import Annotated

import typer

from orchestrator.cli.common import Address, Json, Overrides, Spec, app, is_override, note, print_json
from orchestrator.core.errors import SpecError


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
    from orchestrator.commands.doctor import checks

    if spec and is_override(spec):
        overrides = [spec, *(overrides or ())]
        spec = None
    found, out = [], sys.stdout  # while Ray is connected, its prints go to standard error
    for check in checks(spec, overrides or (), address):
        found.append(check)
        if not json:
            text = textwrap.indent(f"{check.detail}\n{check.advice}".strip(), " " * 21).lstrip()
            print(f"{check.status:<9}{check.name:<12}{text}", file=out, flush=True)
    healthy = all(check.status != "failed" for check in found)
    if json:
        print_json({"ok": healthy, "checks": [check._asdict() for check in found]})
    raise typer.Exit(not healthy)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def slurm(
    spec: Spec,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]... [SBATCH_OPTION]...", help="Overrides, and then options for sbatch."),
    ] = None,
) -> None:
    """Print a batch script that runs the sweep, and requeues itself before the time limit."""
    from orchestrator.chains import chain
    from orchestrator.commands.slurm import script

    if spec == "-":
        raise SpecError("Each job reads the spec again, so it cannot come from standard input. Save it as a file.")
    if spec.startswith("-"):
        raise SpecError(f"Options for sbatch go after the spec: sweep slurm SPEC {spec}")
    overrides = list(itertools.takewhile(lambda word: not word.startswith("-"), words or ()))
    loaded = chain.load(spec, overrides)
    if loaded.blockers:
        raise SpecError(loaded.blockers)
    text = script(loaded, [spec, *overrides], (words or [])[len(overrides) :])
    for warning in loaded.warnings:
        note(f"Warning: {warning}")
    print(text, end="")
