"""Defines the commands results, fit and report."""

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Json, Overrides, Sweep, app, note, path_argument, print_json
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.outcomes.sweep_outcome import SweepOutcome


class TableFormat(enum.StrEnum):
    """The languages in which `sweep results` prints a table to paste."""

    MARKDOWN = "markdown"
    LATEX = "latex"


@app.command()
def results(
    spec: Sweep,
    overrides: Overrides = None,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print one row for each trial, for a spreadsheet.")] = False,
    table_format: Annotated[
        TableFormat | None, typer.Option("--format", help="Print the table of cells or configurations, ready to paste.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="METRIC,...", help="The metrics in that table. By default the objective.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Rows in each table. By default 20, and all with --format.")
    ] = None,
) -> None:
    """Show the ranking and what it says, also during a run."""
    from orchestrator.commands import lookup
    from orchestrator.outcomes.warnings import ranking_warnings
    from orchestrator.reporting import documents, markup, summary, tabular
    from orchestrator.reporting.paper_table import paper_tables

    outputs = [option for option, given in {"--json": json, "--csv": csv, "--format": table_format}.items() if given]
    if len(outputs) > 1:
        raise SpecError(f"Give {outputs[0]} or {outputs[1]}, not both.")
    if columns is not None and not table_format:
        raise SpecError("--columns chooses the metrics of --format markdown or --format latex. Add one of those.")
    outcome = lookup.read_outcome(spec, overrides or ())
    if json:
        print_json(documents.results_document(outcome))
    elif csv:
        sys.stdout.buffer.write(tabular.to_csv(outcome).encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    elif table_format:
        require_trials(outcome)
        metrics = [name.strip() for name in (columns or "").split(",") if name.strip()]
        write = markup.markdown if table_format is TableFormat.MARKDOWN else markup.latex
        print("\n\n".join(write(table) for table in paper_tables(outcome, metrics, rows)), flush=True)
        for warning in ranking_warnings(outcome):
            note(summary.warning_lines([warning]))
    else:
        print(summary.full(outcome, rows or summary.DEFAULT_ROWS), flush=True)
    remark = _remark_on_other_trials(outcome)
    if remark:
        note(remark)
    raise typer.Exit(0 if outcome.ranking.has_every_winner else 1)


@app.command()
def fit(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A spec, a sweep's folder or address, or a CSV file.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, or for a file the rows to keep.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="KEY", help="The key, metric or column with the size.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="KEY", help="The one with the amount of training.")] = None,
    score: Annotated[str | None, typer.Option(metavar="KEY", help="The loss. By default the objective.")] = None,
    tuned: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A setting to fit a law for. By default a sweep's own.")
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="SIZE,TOKENS", help="Predict there, as in 13B,260B.")] = None,
    compute: Annotated[str | None, typer.Option(metavar="FLOPS", help="Find the best size for this budget.")] = None,
    json: Json = False,
) -> None:
    """Fit scaling laws to a sweep or a table, and predict a larger run."""
    from orchestrator import api
    from orchestrator.reporting import summary

    laws = api.fit(
        source,
        overrides or (),
        size=size,
        tokens=tokens,
        score=score,
        tuned=tuned or None,
        at=None if at is None else _parse_size_and_tokens(at),
        compute=None if compute is None else _parse_flops(compute),
    )
    if json:
        print_json(laws.to_json())
    else:
        print(summary.fit(laws, rows=40), flush=True)


def _parse_size_and_tokens(text: str) -> tuple[float, float]:
    """Return the two numbers of `--at`."""
    from orchestrator.analysis.scaling.ladder import amount

    size_text, _, tokens_text = text.partition(",")
    size = amount(size_text)
    # `amount` accepts thousands separators, so a second comma has to be refused here.
    tokens = None if "," in tokens_text else amount(tokens_text)
    if not size or not tokens:
        raise SpecError(f"--at takes a size and its tokens, such as 13B,260B or 1.3e10,2.6e11, not {text}.")
    return size, tokens


def _parse_flops(text: str) -> float:
    """Return the number of `--compute`."""
    from orchestrator.analysis.scaling.ladder import amount

    flops = amount(text)
    if not flops:
        raise SpecError(f"--compute takes a number of FLOPs, such as 1e21, not {text}.")
    return flops


@app.command()
def report(
    spec: Sweep,
    to: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    overrides: Overrides = None,
) -> None:
    """Write one page of plots that works offline, and attach it to the MLflow parent run."""
    from orchestrator.commands import lookup, mlflow_sync
    from orchestrator.reporting.report import page

    outcome = lookup.read_outcome(spec, overrides or ())
    require_trials(outcome)
    path = page.write(outcome, to)
    print(f"Wrote the report of {outcome.name} to {path_argument(str(path))}", flush=True)
    note(mlflow_sync.attach(path, outcome.store, lookup.tracking_of(outcome, spec, overrides or ())))


def _remark_on_other_trials(outcome: "SweepOutcome") -> str:
    """Say how many stored trials lie outside the spec's space, or return "" if none does."""
    inside_count = len(outcome.records)
    outside_count = len(outcome.history.trials) - inside_count
    if not outside_count:
        return ""
    remark = f"{outside_count:,} more trials in the store lie outside this space."
    if inside_count:
        return remark
    return f"{remark} Give the overrides that they ran with, or the folder: {path_argument(outcome.store.address)}"


def require_trials(outcome: "SweepOutcome") -> None:
    """Raise SpecError if no stored trial lies inside the spec's space."""
    if not outcome.records:
        cause = _remark_on_other_trials(outcome) or f"No sweep has run at {outcome.store.address}."
        raise SpecError("\n".join([cause, *outcome.spec_warnings]))
