"""Defines the commands that print a spec or describe one: init, schema and import."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import app, note
from orchestrator.recipes import registry

if TYPE_CHECKING:
    from orchestrator.importers.page import Imported


@app.command()
def init(
    recipe: Annotated[str, typer.Argument(help=", ".join(registry.BUILT_IN), autocompletion=registry.names)],
) -> None:
    """Print a commented starter spec."""
    from orchestrator.spec import key_docs

    print(key_docs.starter(recipe), end="")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from orchestrator.spec import schema as spec_schema

    print(json.dumps(spec_schema.schema(), indent=1))


importing = typer.Typer(help="Print the spec for another tool's sweep file.", no_args_is_help=True)
app.add_typer(importing, name="import")


@importing.command("wandb")
def import_wandb(file: Annotated[str, typer.Argument(help="A W&B sweep file, or - for standard input.")]) -> None:
    """Print the spec for a W&B sweep file."""
    from orchestrator.importers.wandb.converting import convert

    _print_imported(convert(file))


@importing.command("hydra", context_settings={"ignore_unknown_options": True})
def import_hydra(
    config: Annotated[str, typer.Argument(help="The app's config, or the one that sets up its sweeper.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="As you would give them to --multirun.")] = None,
    script: Annotated[str | None, typer.Option(help="The app. By default found from its @hydra.main.")] = None,
) -> None:
    """Print the spec for a Hydra multirun, or for the Optuna sweeper's config."""
    from orchestrator.importers.hydra.converting import convert

    _print_imported(convert(config, overrides or (), script))


@importing.command("optuna")
def import_optuna(
    objective: Annotated[str, typer.Argument(help="The objective, as FILE.py:FUNCTION.")],
    direction: Annotated[
        list[str] | None, typer.Option(help="minimize or maximize, once for each objective. By default the study's.")
    ] = None,
) -> None:
    """Print the spec for an Optuna objective, with the axes that its suggest_* calls name. Nothing is run."""
    from orchestrator.importers.optuna.converting import convert

    _print_imported(convert(objective, direction or ()))


def _print_imported(imported: "Imported") -> None:
    """Print an imported spec, with the importer's remarks on standard error."""
    for remark in imported.notes:
        note(str(remark))
    sys.stdout.buffer.write(imported.text.encode(errors="backslashreplace"))  # a spec is UTF-8 in any locale
