"""Holds the application, and the arguments and output helpers that the commands share."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.models import OptionInfo

from orchestrator.core.errors import SweepError
from orchestrator.core.values import json_safe

GROUPS = {
    "Write a spec": ("init", "import", "schema", "plan", "debug"),
    "Run and steer": ("run", "update", "stop", "doctor", "slurm"),
    "Look around": ("list", "results", "show", "logs", "compare", "ui"),
    "Take the answer": ("report", "fit", "export"),
    "Keep the store": ("sync", "delete", "reset", "repair"),
}


class GroupedCommands(TyperGroup):
    """Lists the commands in `--help` under the headings of GROUPS."""

    def format_commands(self, ctx: object, formatter: Any) -> None:
        width = max(len(name) for name in self.commands)
        for heading, names in GROUPS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(limit=200)) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


def _complete_trial(ctx: typer.Context, incomplete: str) -> list[str]:
    """Return the trial names that complete a word in the shell, for the sweep that stands earlier on the line."""
    from orchestrator.commands import lookup

    # While the line is incomplete, the spec may still be among the unparsed words. "-" also stands for no spec.
    spec = ctx.params.get("spec") or next(iter(ctx.args), "-")
    if spec == "-":  # reading standard input would hang the shell
        return []
    try:
        trial_ids = lookup.find_store(spec).history().trials
    except SweepError:
        return []
    return [name for name in ("best", *trial_ids) if name.startswith(incomplete)]


app = typer.Typer(
    cls=GroupedCommands,
    help="Hyperparameter sweeps written in YAML. Start with `sweep init function > sweep.yaml`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks show local variables, which may be secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Spec = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML or JSON file, - for standard input, or inline JSON.")]
Sweep = Annotated[str, typer.Argument(metavar="SPEC", help="A spec, or the sweep's folder or s3:// address.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of any key.")]
Address = Annotated[str | None, typer.Option(help="A Ray head, HOST:PORT. By default $RAY_ADDRESS, else its own.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
TrialName = Annotated[
    str, typer.Argument(metavar="TRIAL", help="The start of a trial's id, or `best`.", autocompletion=_complete_trial)
]


def trial_option(help: str) -> OptionInfo:
    """Declare an option that takes a trial's id, which the shell can complete."""
    option: OptionInfo = typer.Option(metavar="ID", help=help, autocompletion=_complete_trial)
    return option


def is_override(word: str) -> bool:
    """Tell whether a word is KEY=VALUE, in a place where a spec, a folder or an address could stand too."""
    return "=" in word and not word.startswith(("{", "s3://")) and not os.path.exists(word)


def print_json(document: object) -> None:
    """Print a document as strict JSON, indented if it goes to a terminal."""
    indent = 2 if sys.stdout.isatty() else None
    try:
        print(json.dumps(document, allow_nan=False, indent=indent))
    except ValueError:  # it holds NaN or infinity. That is rare, and looking for them first would be slow
        print(json.dumps(json_safe(document), indent=indent))


def note(message: str) -> None:
    """Print a message to standard error, so that it stays out of output that a program reads."""
    print(message, file=sys.stderr)


def path_argument(address: str) -> str:
    """Return a path or an address as it can be typed into a shell in this folder."""
    from orchestrator.spec.reading import display

    return shlex.quote(address if "://" in address else display(Path(address)))
