"""Draws the figures that set choices side by side: the grid's cells, the means over seeds, and the Pareto front.

A cell is one combination of the values of the grid axes, and holds the configurations that a search tried there.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, first_losses, params_of, stopped_early
from orchestrator.core.scoring import intervals
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import format_param
from orchestrator.reporting.report.drawing import (
    BEST_MARKER,
    BLUE,
    GREY,
    ORANGE,
    Figure,
    PlotlyJson,
    hover_text,
    label,
    sample,
)
from orchestrator.reporting.report.scales import score_axis

MAX_DOTS_PER_ROW = 100
MAX_NAME_PARAMS = 4
MAX_NAME_LENGTH = 24  # characters, for each key and each value in a row's name
CROWDED_FRONT = 50  # a front with so many configurations gets smaller marks


class _Row(NamedTuple):
    """One row of a dot plot, which marks a configuration's mean and draws further losses as grey dots."""

    name: str
    configuration: ScoredConfiguration  # it must have a mean
    dot_losses: list[float]  # on the first objective


def cells(analysis: Analysis, shown: Sequence[Cell]) -> Figure:
    """Return a figure with a row for each cell, which marks its best configuration among the cell's others.

    Of the others, only those that did not stop early are drawn. Each shown cell's best must have a mean.
    """
    rows = []
    for cell in shown:
        name = _row_name({key: value for key, value in cell.fixed.items() if key not in analysis.block_values})
        best_trial = best_member(cell.best).trial
        if stopped_early(best_trial):
            name += f"<br>({best_trial.state} at step {best_trial.reports[-1].step})"
        other_losses = [
            other.mean[0]
            for other in cell.configurations[1:]
            if other.mean and not stopped_early(best_member(other).trial)
        ]
        rows.append(_Row(name=name, configuration=cell.best, dot_losses=other_losses))
    return _dot_plot(analysis, rows, mean_legend="at its best settings", dot_legend="at other settings")


def means(analysis: Analysis, shown: Sequence[ScoredConfiguration]) -> Figure:
    """Return a figure with a row for each configuration: its mean and its interval, among its seeds."""
    rows = []
    for configuration in shown:
        varied_params = {key: value for key, value in params_of(configuration).items() if key in analysis.varied_keys}
        name = _row_name(varied_params)
        rows.append(_Row(name=name, configuration=configuration, dot_losses=first_losses(configuration)))
    return _dot_plot(
        analysis, rows, mean_legend="mean and 95% interval", dot_legend=f"one {analysis.outcome.replicates.unit}"
    )


def _row_name(params: Mapping[str, object]) -> str:
    """Return the label of a row, with two params on each line."""
    pairs = []
    for key, value in list(params.items())[:MAX_NAME_PARAMS]:
        short_key = label(key.removeprefix("params."), MAX_NAME_LENGTH)
        pairs.append(f"{short_key}={label(format_param(key, value), MAX_NAME_LENGTH)}")
    lines = ["  ".join(pairs[start : start + 2]) for start in range(0, len(pairs), 2)]
    name = "<br>".join(lines)
    return f"{name} …" if len(params) > MAX_NAME_PARAMS else name


def _dot_plot(analysis: Analysis, rows: Sequence[_Row], mean_legend: str, dot_legend: str) -> Figure:
    """Return a figure that shows each row's mean score on the first objective, with its interval and its dots."""
    objective = analysis.outcome.objectives[0]
    configurations = [row.configuration for row in rows]
    mean_scores = _mean_scores(configurations, objective, objective_index=0)
    row_numbers = list(range(len(rows)))
    dot_scores = []
    dot_row_numbers = []
    for row_number, row in enumerate(rows):
        for loss in sample(row.dot_losses, MAX_DOTS_PER_ROW):
            dot_scores.append(objective.to_score(loss))
            dot_row_numbers.append(row_number)

    dots: PlotlyJson = {
        "x": dot_scores,
        "y": dot_row_numbers,
        "name": dot_legend,
        "hoverinfo": "x",
        "marker": {"color": GREY, "size": 7, "opacity": 0.7},
        "mode": "markers",
    }
    mean_marks: PlotlyJson = {
        "x": mean_scores,
        "y": row_numbers,
        "name": mean_legend,
        "marker": {"color": BLUE, "size": 11},
        "hoverinfo": "x+text",
        "hovertext": _hover_texts(analysis, configurations),
        "mode": "markers",
    }
    half_widths = [_half_width(configuration, analysis.outcome.replicates.folds) for configuration in configurations]
    if any(half_widths):
        mean_marks["error_x"] = {"array": half_widths, "color": BLUE}
    layout: PlotlyJson = {
        "xaxis": score_axis(objective.metric, [*mean_scores, *dot_scores], keep_in_view=mean_scores),
        "yaxis": {"tickvals": row_numbers, "ticktext": [row.name for row in rows], "range": [len(rows) - 0.5, -0.5]},
        "showlegend": bool(dot_scores),
    }
    traces = [dots, mean_marks] if dot_scores else [mean_marks]
    return Figure(data=traces, layout=layout, height=120 + 34 * len(rows))


def _half_width(configuration: ScoredConfiguration, folds: int) -> float:
    """Return half the width of a configuration's 95% interval on the first objective, or zero without repeats."""
    if len(configuration.samples) < 2:
        return 0.0
    return intervals.interval(first_losses(configuration), folds).half_width


def pareto(analysis: Analysis, x_index: int, y_index: int, max_others: int) -> Figure:
    """Return the Pareto front among the other configurations, in the plane of the objectives with these indices.

    At most `max_others` configurations that are not on the front are drawn.
    """
    objectives = analysis.outcome.objectives
    front = sorted(analysis.pareto_front, key=lambda configuration: (configuration.mean or ())[x_index])
    front_identities = {id(configuration) for configuration in front}
    dominated = [entry for entry in analysis.configurations if entry.mean and id(entry) not in front_identities]
    dominated = sample(dominated, max_others)

    def marks(configurations: list[ScoredConfiguration], name: str, marker: PlotlyJson) -> PlotlyJson:
        return {
            "x": _mean_scores(configurations, objectives[x_index], x_index),
            "y": _mean_scores(configurations, objectives[y_index], y_index),
            "name": name,
            "marker": marker,
            "hovertext": _hover_texts(analysis, configurations),
            "hoverinfo": "x+y+text",
            "mode": "markers",
        }

    def axis(index: int) -> PlotlyJson:
        objective = objectives[index]
        better = "lower" if objective.minimize else "higher"
        front_scores = _mean_scores(front, objective, index)
        all_scores = front_scores + _mean_scores(dominated, objective, index)
        return score_axis(f"{objective.metric} ({better} is better)", all_scores, keep_in_view=front_scores)

    front_marker = BEST_MARKER | {"symbol": "circle", "size": 10 if len(front) < CROWDED_FRONT else 6}
    front_trace = marks(front, "on the front", front_marker)
    if len(objectives) == 2:  # with more, the front is no curve in this plane
        front_trace["mode"] = "lines+markers"
        front_trace["line"] = {"shape": "hv", "color": ORANGE, "width": 1.5}
    dominated_trace = marks(dominated, "beaten on every objective", {"color": GREY, "size": 6, "opacity": 0.7})
    layout: PlotlyJson = {"xaxis": axis(x_index), "yaxis": axis(y_index), "showlegend": True}
    return Figure(data=[dominated_trace, front_trace], layout=layout, height=400)


def _mean_scores(
    configurations: Sequence[ScoredConfiguration], objective: Objective, objective_index: int
) -> list[float]:
    mean_losses = (configuration.mean for configuration in configurations)
    return [objective.to_score(losses[objective_index]) for losses in mean_losses if losses]


def _hover_texts(analysis: Analysis, configurations: Sequence[ScoredConfiguration]) -> list[str]:
    return [hover_text(best_member(configuration).trial, analysis.varied_keys) for configuration in configurations]
