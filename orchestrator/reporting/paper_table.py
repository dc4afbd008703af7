"""Builds the tables of `sweep results --format markdown` and `latex`, which are meant to be pasted into a text."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.analysis.answer import metric_on_test_rows
from orchestrator.analysis.baseline import CellResult, cell_results
from orchestrator.analysis.sweep_analysis import Analysis, best_member, params_of, stopped_early
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import Table, format_count
from orchestrator.core.scoring import intervals
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.standing import ScoredTrial, Tier
from orchestrator.core.values import format_param
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import tables

DIGITS = 4  # of a score
MAX_VALUE_LENGTH = 200  # characters


class _Row(NamedTuple):
    params: dict[str, Any]
    configuration: ScoredConfiguration
    block: Analysis
    cell: CellResult | None = None


def paper_tables(outcome: SweepOutcome, columns: Sequence[str], max_rows: int | None) -> list[Table]:
    """Return the table of the grid's cells, or without a grid that of the configurations, and then any mean ranks.

    `columns` names the metrics to show. By default they are the objectives, and the first one on the test rows.
    Raises SpecError for a metric that no trial has.
    """
    analysis = Analysis(outcome)
    metrics = _checked_metrics(outcome, columns)
    if len(analysis.cells) > 1:
        rows = [
            _Row(
                params=result.cell.fixed | result.cell.tuned,
                configuration=result.cell.best,
                block=result.block,
                cell=result,
            )
            for result in cell_results(analysis)
        ]
    else:
        rows = [_Row(params=params_of(entry), configuration=entry, block=analysis) for entry in analysis.configurations]
    shown = rows[:max_rows]
    grid = outcome.replicates.grid
    fixed_keys = [key for row in shown if row.cell for key in row.cell.cell.fixed]
    # A variant's name stands for the values that it fixes.
    tuned_keys = [key for key in analysis.varied_keys if any(axis.varies for axis in analysis.axes(key))]
    keys = list(dict.fromkeys([*grid.blocks, *fixed_keys, *tuned_keys]))

    columns_by_name = [(key.removeprefix("params."), [_param_text(row, key) for row in shown]) for key in keys]
    columns_by_name += [(metric, [_metric_text(row, metric) for row in shown]) for metric in metrics]
    if grid.baseline:
        differences = [tables.difference_text(row.cell) if row.cell else "-" for row in shown]
        columns_by_name.append((f"{outcome.metrics[0]} against the baseline", differences))
    most_runs = max(len(row.configuration.counted) for row in shown)
    remarks = [_remark(row, most_runs) for row in shown]
    if any(remarks):
        columns_by_name.append(("remark", remarks))
    main_table = Table(
        title=_caption(analysis, metrics, most_runs),
        header=[name for name, _ in columns_by_name],
        rows=[list(cells) for cells in zip(*(cells for _, cells in columns_by_name), strict=True)],
        total=len(rows),
    )
    ranks = tables.mean_ranks(analysis, max_rows or len(rows))
    if ranks is None:
        return [main_table]
    return [main_table, replace(ranks, header=[name.removeprefix("params.") for name in ranks.header])]


def _checked_metrics(outcome: SweepOutcome, columns: Sequence[str]) -> list[str]:
    known = {*outcome.metrics}
    for scored in outcome.ranking.order:
        known.update(_metrics_of(scored))
    if not columns:
        test_metric = metric_on_test_rows(outcome)
        return [*outcome.metrics, test_metric] if test_metric in known else outcome.metrics
    for metric in columns:
        if metric not in known:
            hint = did_you_mean(metric, known) or f" They have {', '.join(sorted(known)[:20])}."
            raise SpecError(f"--columns names {metric}, which no trial has with its score.{hint}")
    return list(columns)


def _metrics_of(scored: ScoredTrial) -> dict[str, float]:
    """Return the metrics that go with a trial's score, and the last values of those that it has only logged."""
    return scored.trial.last_logged | scored.trial.metrics_of(scored.report)


def _param_text(row: _Row, key: str) -> str:
    if key not in row.params:
        return "-"
    value = row.params[key]
    is_sampled = not any(axis.is_listed for axis in row.block.axes(key)) and isinstance(value, float)
    return f"{value:.3g}" if is_sampled else format_param(key, value, MAX_VALUE_LENGTH)


def _metric_text(row: _Row, metric: str) -> str:
    """Return a metric's mean over the replicates that have it, with its interval over them or over the test rows."""
    outcome = row.block.outcome
    members = row.configuration.counted or [best_member(row.configuration)]
    values = [(_metrics_of(member) | outcome.scores(member)).get(metric, math.nan) for member in members]
    measured = [(member, value) for member, value in zip(members, values, strict=True) if math.isfinite(value)]
    if not measured:
        return "-"
    values = [value for _, value in measured]
    text = f"{statistics.fmean(values):#.{DIGITS}g}".rstrip(".")
    if len(set(values)) > 1:
        return f"{text} ± {intervals.interval(values, outcome.replicates.folds).half_width:.2g}"
    member = measured[0][0]
    for result in member.trial.evaluations_of(member.report).values():
        if metric in result["intervals"]:
            low, high = result["intervals"][metric]
            return f"{text} ({low:#.{DIGITS}g} to {high:#.{DIGITS}g})"
    return text


def _remark(row: _Row, most_runs: int) -> str:
    """Return what a reader must know of a row's figures, or an empty text."""
    best = best_member(row.configuration)
    if best.tier is Tier.INFEASIBLE:
        return "breaks a constraint" if best.breaks_constraints else "lacks a constraint's metric"
    if best.tier is Tier.UNSCORED and best.trial.state == "completed":
        return "no score"
    if not best.may_win or stopped_early(best.trial):
        return best.trial.state
    remarks = []
    runs = len(row.configuration.counted)
    if best.is_stale:
        remarks.append("stale")
    if row.configuration.has_diverged:
        remarks.append("a run diverged")
    if runs < most_runs:
        remarks.append(f"{runs} of {most_runs} runs")
    if row.block.is_tied(row.configuration):
        remarks.append("tied with the best")
    return ", ".join(remarks)


def _caption(analysis: Analysis, metrics: Sequence[str], most_runs: int) -> str:
    """Return the sentences that say what the table's figures are."""
    outcome = analysis.outcome
    sentences = []
    if len(analysis.cells) > 1 and analysis.has_search:
        sentences.append("Each row is at its own best settings.")
    if most_runs > 1:
        runs = format_count(most_runs, outcome.replicates.unit)
        sentences.append(f"A figure with ± is a mean over {runs}, with its 95% interval.")
    selecting = [metric for metric in metrics if metric in outcome.metrics]
    if selecting:
        sentences.append(f"The rows were selected and ordered by {' and '.join(selecting)}.")
    if metric_on_test_rows(outcome) in metrics:
        sentences.append("The test rows took no part in that, and a range beside their score is its 95% interval.")
    if outcome.replicates.grid.baseline and outcome.replicates:
        sentences.append("The differences are by pairs, and their 95% intervals hold together.")
    return " ".join(sentences)
