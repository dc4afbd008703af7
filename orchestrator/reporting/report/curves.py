"""Draws the trials' learning curves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.scoring.objective import has_finite_values
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.reporting.report import drawing
from orchestrator.reporting.report.drawing import BLUE, GREEN, ORANGE, PURPLE, Figure, PlotlyJson
from orchestrator.reporting.report.scales import USUAL_TICKS, score_axis

MAX_POINTS_PER_CURVE = 200
LEADER_COLOURS = (BLUE, ORANGE, GREEN, PURPLE)  # the best trials get one bright colour each
MUTED_STATE_COLOURS = {  # for all other trials
    "completed": "#8fa3b8",
    "pruned": "#8a6d4b",
    "paused": "#b9a66b",
    "running": "#5f9e8a",
    "cancelled": "#6f7782",
    "failed": "#c0392b",
    "diverged": "#7b3294",
}
LEADER_WIDTH = 2.5
OTHER_WIDTH = 1


class _Curve(NamedTuple):
    """The points of one trial that are drawn."""

    steps: list[int]
    values: list[float]
    hover_along: str  # what hovering over its line shows
    hover_at_end: str


def learning_curves(analysis: Analysis, trials: Sequence[ScoredTrial], metric: str) -> Figure:
    """Return the curves of one metric for these trials, which are ordered best first. The leaders stand out.

    The leaders are the first few trials, which each get a colour. All others share one trace for each state.
    """
    leaders = [scored for scored in trials[: len(LEADER_COLOURS)] if scored.may_win]
    all_curves: list[_Curve] = []
    traces = []
    for state, group in drawing.by_state(trials[len(leaders) :]).items():
        curves = [_curve(analysis, scored, metric, is_leader=False) for scored in group]
        traces.append(_trace(curves, f"{state} ({len(group):,})", MUTED_STATE_COLOURS[state], OTHER_WIDTH))
        all_curves += curves
    for index, scored in reversed(list(enumerate(leaders))):  # the best one is drawn last, and so on top
        curve = _curve(analysis, scored, metric, is_leader=True)
        trace = _trace([curve], f"#{index + 1} {scored.trial.id}", LEADER_COLOURS[index], LEADER_WIDTH)
        traces.append(trace | {"legendrank": index})
        all_curves.append(curve)

    values = [value for curve in all_curves for value in curve.values]
    leader_values = [scored.report.metrics[metric] for scored in leaders if scored.report]
    y_axis = score_axis(metric, values, keep_in_view=[value for value in leader_values if value in values])
    x_axis: PlotlyJson = {"title": {"text": "step"}}
    steps = sorted({step for curve in all_curves for step in curve.steps})
    if len(steps) <= USUAL_TICKS:
        x_axis["tickvals"] = steps
    return Figure(data=traces, layout={"xaxis": x_axis, "yaxis": y_axis, "showlegend": True}, height=400)


def _curve(analysis: Analysis, scored: ScoredTrial, metric: str, is_leader: bool) -> _Curve:
    """Return a trial's finite values of a metric. A long curve is thinned, and keeps its last and its scoring step."""
    reports = [report for report in scored.trial.reports if has_finite_values(report.metrics, [metric])]
    if len(reports) > MAX_POINTS_PER_CURVE:
        stride = math.ceil(len(reports) / MAX_POINTS_PER_CURVE)
        scoring_step = scored.report.step if scored.report else None
        reports = [
            report
            for index, report in enumerate(reports)
            if index % stride == 0 or report is reports[-1] or report.step == scoring_step
        ]
    description = drawing.hover_text(scored.trial, analysis.varied_keys)
    return _Curve(
        steps=[report.step for report in reports],
        values=[report.metrics[metric] for report in reports],
        hover_along=description if is_leader else scored.trial.id,  # the short text keeps the page small
        hover_at_end=description,
    )


def _trace(curves: Sequence[_Curve], name: str, colour: str, width: float) -> PlotlyJson:
    """Return several curves as one trace, with a dot at the end of each. A point of None makes the gap after each."""
    steps: list[int | None] = []
    values: list[float | None] = []
    hover_texts: list[str] = []
    dot_sizes: list[float] = []
    for curve in curves:
        points_before_end = len(curve.steps) - 1
        steps += [*curve.steps, None]
        values += [*curve.values, None]
        hover_texts += [curve.hover_along] * points_before_end + [curve.hover_at_end, ""]
        dot_sizes += [0] * points_before_end + [4 + width, 0]
    return {
        "x": steps,
        "y": values,
        "hovertext": hover_texts,
        "marker": {"size": dot_sizes, "line": {"width": 0}, "opacity": 1},
        "line": {"color": colour, "width": width},
        "opacity": 1 if len(curves) <= drawing.MAX_OPAQUE_LINES else 0.6,
        "name": name,
        "mode": "lines+markers",
        "hoverinfo": "x+y+text",
    }
