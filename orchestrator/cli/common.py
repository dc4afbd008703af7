"""What the commands share."""

import contextlib
import json
import os
import shlex
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from orchestrator.core.errors import SweepError
from orchestrator.core.values import json_safe

GROUPS = {
    "Write a spec": ("init", "import", "schema", "plan", "debug"),
    "Run and steer": ("run", "update", "stop", "doctor", "slurm"),
    "Look around": ("list", "results", "show", "logs", "compare", "ui"),
    "Take the answer": ("report", "fit", "export"),
    "Keep the store": ("sync", "delete", "reset", "repair"),
}


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(x.ljust(width), self.commands[x].get_short_help_str(200)) for x in names])


def _trial_names(ctx: typer.Context, incomplete: str) -> list[str]:
    """For the shell's completion."""
    from orchestrator import api

    with contextlib.suppress(SweepError):
        spec = ctx.params.get("spec") or next(iter(ctx.args), "-")
        names = [] if spec == "-" else ["best", *api.locate(spec).history().trials]
        return [name for name in names if name.startswith(incomplete)]
    return []


app = typer.Typer(
    cls=Commands,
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
    str, typer.Argument(metavar="TRIAL", help="The start of a trial's id, or `best`.", autocompletion=_trial_names)
]


def trial_option(help: str) -> Any:
    return typer.Option(metavar="ID", help=help, autocompletion=_trial_names)


def is_override(word: str) -> bool:
    """Where a spec may stand too."""
    return "=" in word and not word.startswith(("{", "s3://")) and not os.path.exists(word)


def print_json(document: Any) -> None:
    indent = 2 if sys.stdout.isatty() else None
    try:
        print(json.dumps(document, allow_nan=False, indent=indent))
    except ValueError:
        print(json.dumps(json_safe(document), indent=indent))


def note(message: str) -> None:
    print(message, file=sys.stderr)


def path_argument(address: str) -> str:
    """A sweep's address as it can be typed."""
    from pathlib import Path

    from orchestrator.spec.reading import display

    return shlex.quote(address if "://" in address else display(Path(address)))
