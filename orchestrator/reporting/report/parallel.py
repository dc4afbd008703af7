"""Draws parallel coordinates, in which each trial is a line through its values and its scores.

They are made of plain lines, because Plotly's own parallel coordinates need WebGL, which not every browser has.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting.report import drawing
from orchestrator.reporting.report.drawing import BLUE, INK, ORANGE, Figure, PlotlyJson, label
from orchestrator.reporting.report.scales import ParamScale

UNUSED_HEIGHT = -0.15  # where a line passes an axis that its trial does not have. Values lie between 0 and 1
SCORE_TICKS = 5
MANY_LINES = 100  # from so many on, the lines are thinner


class _Band(NamedTuple):
    """A stretch of the ranking whose trials share a colour. Its ends are fractions of the ranking, 0 being the best."""

    start: float
    end: float
    name: str
    colour: str


BANDS = (  # the better ones come later, so that they are drawn on top
    _Band(start=0.5, end=1.0, name="the worse half", colour="#c4cbd4"),
    _Band(start=0.15, end=0.5, name="the better half", colour="#7fb9e0"),
    _Band(start=0, end=0.15, name="the best 15%", colour=BLUE),
)


class _Tick(NamedTuple):
    """A label on a column."""

    height: float
    text: str


class _Column(NamedTuple):
    """One vertical axis of the figure."""

    name: str
    heights: list[float]  # at which each drawn trial passes it
    ticks: list[_Tick]


def parallel_coordinates(
    analysis: Analysis, shown: Sequence[ScoredTrial], ranked: Sequence[ScoredTrial], scales: Sequence[ParamScale]
) -> Figure:
    """Return the figure for the `shown` trials, each coloured by its place among the `ranked` ones.

    Both are ordered best first, and all have a score.
    """
    outcome = analysis.outcome
    columns = [_param_column(scale, shown) for scale in scales]
    columns += [_score_column(outcome, metric, shown) for metric in outcome.metrics]
    hover_texts = [drawing.hover_text(scored.trial, analysis.varied_keys) for scored in shown]
    rank_fraction_by_id = {scored.trial.id: index / len(ranked) for index, scored in enumerate(ranked)}
    width = 1.5 if len(shown) < MANY_LINES else 1

    traces = []
    for band in BANDS:  # index 0 is the best trial, which is left out here and gets its own trace below
        indices = [
            index
            for index in range(1, len(shown))
            if band.start <= rank_fraction_by_id[shown[index].trial.id] < band.end
        ]
        if indices:
            line: PlotlyJson = {"color": band.colour, "width": width}
            traces.append(_lines(columns, hover_texts, indices, band.name, line))
    traces.append(_lines(columns, hover_texts, [0], "the best", {"color": ORANGE, "width": 3}))
    return Figure(data=traces, layout=_layout(columns), height=400)


def _param_column(scale: ParamScale, trials: Sequence[ScoredTrial]) -> _Column:
    """Return the column of one axis of the space."""
    heights = []
    for scored in trials:
        params = scored.trial.params
        heights.append(scale.relative_position(params[scale.key]) if scale.key in params else UNUSED_HEIGHT)
    ticks = []
    for value in scale.ticks():
        shown_value = value if scale.is_listed else _round_to_four_digits(value)
        ticks.append(_Tick(height=scale.relative_position(value), text=label(shown_value, limit=18)))
    if UNUSED_HEIGHT in heights:
        ticks.append(_Tick(height=UNUSED_HEIGHT, text="not used"))
    return _Column(name=scale.key, heights=heights, ticks=ticks)


def _score_column(outcome: SweepOutcome, metric: str, trials: Sequence[ScoredTrial]) -> _Column:
    """Return the column of one objective. Its scores are spaced by rank, so a few bad ones do not squeeze the rest."""
    scores = [outcome.scores(scored)[metric] for scored in trials]
    ordered = sorted(set(scores))
    last_index = len(ordered) - 1
    height_by_score = {score: index / max(last_index, 1) for index, score in enumerate(ordered)}
    tick_scores = {ordered[round(tick * last_index / (SCORE_TICKS - 1))] for tick in range(SCORE_TICKS)}
    return _Column(
        name=metric,
        heights=[height_by_score[score] for score in scores],
        ticks=[_Tick(height=height_by_score[score], text=label(_round_to_four_digits(score))) for score in tick_scores],
    )


def _lines(
    columns: list[_Column], hover_texts: list[str], indices: list[int], name: str, line: PlotlyJson
) -> PlotlyJson:
    """Return the lines of the drawn trials with these indices as one trace, in the style that `line` gives.

    A point of None ends each line.
    """
    column_numbers: list[int | None] = []
    heights: list[float | None] = []
    point_texts: list[str] = []
    for index in indices:
        column_numbers += [*range(len(columns)), None]
        heights += [*(column.heights[index] for column in columns), None]
        point_texts += [hover_texts[index]] * (len(columns) + 1)
    return {
        "x": column_numbers,
        "y": heights,
        "hovertext": point_texts,
        "name": name,
        "mode": "lines",
        "line": line,
        "hoverinfo": "text",
        "opacity": 1 if len(indices) <= drawing.MAX_OPAQUE_LINES else 0.55,
    }


def _layout(columns: list[_Column]) -> PlotlyJson:
    """Return the layout, which draws each column as a vertical rule with its ticks beside it."""
    tick_style: PlotlyJson = {
        "showarrow": False,
        "xanchor": "right",
        "xshift": -3,
        "bgcolor": "rgba(255,255,255,.85)",
        "font": {"size": 11},
    }
    rule_style: PlotlyJson = {"type": "line", "y0": 0, "y1": 1, "line": {"color": INK, "width": 1}}
    rules = []
    tick_labels = []
    for number, column in enumerate(columns):
        rules.append(rule_style | {"x0": number, "x1": number})
        tick_labels += [tick_style | {"x": number, "y": tick.height, "text": tick.text} for tick in column.ticks]
    count = len(columns)
    least_height = min(min(column.heights) for column in columns)
    return {
        "xaxis": {
            "tickvals": list(range(count)),
            "ticktext": [label(column.name, limit=28) for column in columns],
            "range": [-0.1 * count, count - 1 + 0.05 * count],  # the first column's ticks need room on its left
            "showgrid": False,
            "showline": False,
        },
        "yaxis": {"visible": False, "range": [least_height - 0.05, 1.05]},
        "shapes": rules,
        "annotations": tick_labels,
        "showlegend": True,
    }


def _round_to_four_digits(number: float) -> float:
    """Return a finite float to four significant digits, and an integer as it is."""
    if isinstance(number, float) and math.isfinite(number):
        return float(f"{number:.4g}")
    return number
