"""init, schema and import: the commands that print a spec or describe one."""

import json
import sys
from typing import Annotated

import typer

from orchestrator import recipes
from orchestrator.cli.common import app, note


@app.command()
def init(recipe: Annotated[str, typer.Argument(help=", ".join(recipes.NAMES))]) -> None:
    """Print a commented starter spec."""
    from orchestrator.spec import key_docs

    print(key_docs.starter(recipe), end="")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from orchestrator.spec import schema as generator

    print(json.dumps(generator.schema(), indent=1))


importing = typer.Typer(help="Print the spec for another tool's sweep file.", no_args_is_help=True)
app.add_typer(importing, name="import")


@importing.command("wandb")
def import_wandb(file: Annotated[str, typer.Argument(help="A W&B sweep file, or - for standard input.")]) -> None:
    """Print the spec for a W&B sweep file."""
    from orchestrator.importers.wandb.converting import convert

    imported = convert(file)
    for remark in imported.notes:
        note(str(remark))
    sys.stdout.buffer.write(imported.text.encode(errors="backslashreplace"))  # a spec is UTF-8 in any locale
