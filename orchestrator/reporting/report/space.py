"""Draws the score against each axis of the space, and the importance of the axes."""

import random
from collections.abc import Sequence

from orchestrator.analysis.failures import BAD_STATES
from orchestrator.analysis.sweep_analysis import Analysis, stopped_early
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.reporting.report.drawing import (
    BEST_MARKER,
    BLUE,
    STATE_COLOURS,
    Figure,
    PlotlyJson,
    by_state,
    hover_text,
    label,
)
from orchestrator.reporting.report.scales import ParamScale, score_axis

FAILURE_STRIP_HEIGHT = 0.04  # as a fraction of the figure's height
JITTER = 0.2  # how far a mark may stray from its listed value, where the values lie 1 apart
MAX_MARKS_PER_VALUE = 3  # with more on average, the marks of a listed value are jittered
MAX_LARGE_MARKS = 200
HOLLOW_MARKER: PlotlyJson = {"symbol": "circle-open", "opacity": 1, "line": {"width": 2}}


def score_against_axis(analysis: Analysis, trials: Sequence[ScoredTrial], scale: ParamScale, metric: str) -> Figure:
    """Return a scatter plot of one score against one axis, for those of the trials that have the axis.

    Failed and diverged trials are marked in a strip along the top, since where they lie is a finding too.
    """
    outcome = analysis.outcome
    trials = [scored for scored in trials if scale.key in scored.trial.params]
    position_by_id = _jittered_positions(trials, scale)
    mark_size = 8 if len(trials) <= MAX_LARGE_MARKS else 4

    def marks(group: Sequence[ScoredTrial], name: str, marker: PlotlyJson) -> PlotlyJson:
        return {
            "x": [position_by_id[scored.trial.id] for scored in group],
            "y": [outcome.scores(scored).get(metric, 0) for scored in group],
            "hovertext": [hover_text(scored.trial, analysis.varied_keys) for scored in group],
            "name": name,
            "mode": "markers",
            "marker": marker,
            "hoverinfo": "y+text",
        }

    contenders = [scored for scored in trials if scored.may_win]
    failures = [scored for scored in trials if scored.trial.state in BAD_STATES]
    traces = []
    for state, group in by_state(contenders).items():
        marker: PlotlyJson = {"color": STATE_COLOURS[state], "size": mark_size, "opacity": 0.75}
        if stopped_early(group[0].trial):
            marker |= HOLLOW_MARKER
        traces.append(marks(group, state, marker))
    for state, group in by_state(failures).items():
        crosses = marks(group, state, {"color": STATE_COLOURS[state], "size": mark_size, "symbol": "x"})
        # The strip is a second, hidden y axis, on which all crosses have the same height.
        traces.append(crosses | {"y": [0] * len(group), "yaxis": "y2", "hoverinfo": "text"})
    winners = [scored for scored in contenders if scored.trial.id == outcome.best]
    if winners:
        traces.append(marks(winners, "best", BEST_MARKER))

    scores = [outcome.scores(scored)[metric] for scored in contenders]
    y_axis = score_axis(metric, scores, keep_in_view=scores[:1])
    layout: PlotlyJson = {"xaxis": scale.axis(), "yaxis": y_axis, "showlegend": True}
    if failures:
        y_axis["domain"] = [0, 1 - 2 * FAILURE_STRIP_HEIGHT]
        layout["yaxis2"] = {"domain": [1 - FAILURE_STRIP_HEIGHT, 1], "visible": False, "fixedrange": True}
    return Figure(data=traces, layout=layout)


def _jittered_positions(trials: Sequence[ScoredTrial], scale: ParamScale) -> dict[str, float]:
    """Return each trial's position on a scale, by its id. Many marks on few listed values are spread out at random."""
    is_crowded = scale.is_listed and len(trials) > MAX_MARKS_PER_VALUE * len(scale.values)
    spread = JITTER if is_crowded else 0.0
    generator = random.Random(0)
    return {
        scored.trial.id: scale.position(scored.trial.params[scale.key]) + generator.uniform(-spread, spread)
        for scored in trials
    }


def importance_bars(shares: dict[str, float], metric: str) -> Figure:
    """Return a bar chart of each axis's share of the importance for one metric."""
    row_numbers = list(range(len(shares)))
    bars: PlotlyJson = {
        "type": "bar",
        "orientation": "h",
        "x": list(shares.values()),
        "y": row_numbers,
        "marker": {"color": BLUE},
        "text": [f"{share:.0%}" for share in shares.values()],
        "textposition": "outside",
        "hoverinfo": "skip",
    }
    names = [label(key) for key in shares]
    layout: PlotlyJson = {
        "xaxis": {"title": {"text": f"importance for {label(metric)}"}, "tickformat": ".0%", "range": [0, 1.1]},
        "yaxis": {"tickvals": row_numbers, "ticktext": names, "autorange": "reversed", "showgrid": False},
    }
    return Figure(data=[bars], layout=layout, height=100 + 30 * len(shares))
