"""init, schema and import: the commands that print a spec or describe one."""

import json
from typing import Annotated

import typer

from orchestrator.cli.common import app


@app.command()
def init(recipe: Annotated[str, typer.Argument(help="gpt, classify, chat, function or script.")]) -> None:
    """Print a commented starter spec."""
    from orchestrator.spec import reference

    print(reference.starter(recipe), end="")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from orchestrator.spec import schema as generator

    print(json.dumps(generator.schema(), indent=1))
