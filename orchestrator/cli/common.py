"""What the commands share."""

import json
import shlex
import sys
from typing import Annotated, Any

import typer

from orchestrator.core.values import strict

app = typer.Typer(
    help="Hyperparameter sweeps written in YAML. Start with `sweep init function > sweep.yaml`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks show local variables, which may be secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Spec = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML or JSON file, - for standard input, or inline JSON.")]
Sweep = Annotated[str, typer.Argument(metavar="SPEC", help="A spec, or the sweep's folder or s3:// address.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of any key.")]
Address = Annotated[str | None, typer.Option(help="A Ray head, HOST:PORT. By default $RAY_ADDRESS, else its own.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def print_json(document: Any) -> None:
    indent = 2 if sys.stdout.isatty() else None
    try:
        print(json.dumps(document, allow_nan=False, indent=indent))
    except ValueError:
        print(json.dumps(strict(document), indent=indent))


def note(message: str) -> None:
    print(message, file=sys.stderr)


def path_argument(address: str) -> str:
    """A sweep's address as it can be typed."""
    from pathlib import Path

    from orchestrator.spec.reading import display

    return shlex.quote(address if "://" in address else display(Path(address)))
