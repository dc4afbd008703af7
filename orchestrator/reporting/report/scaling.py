"""Draws scaling laws on log axes, and the score against a setting at each size.

A law is fitted to a ladder, which is a set of runs at several model sizes and lengths. A length is a number of tokens.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy

from orchestrator.analysis.scaling import tuning
from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.scaling.laws import Point
from orchestrator.analysis.transfer import SettingTransfer
from orchestrator.core.formatting import format_magnitude, format_params
from orchestrator.core.scoring.objective import Objective
from orchestrator.reporting.report.drawing import (
    BEST_MARKER,
    BLUE,
    GREEN,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    Figure,
    PlotlyJson,
    label,
)
from orchestrator.reporting.report.scales import log_tick_values, score_axis
from orchestrator.reporting.transfer_text import held_choices

Law = Callable[[float, float], float]  # gives a value for a size and its tokens

SIZE_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED)
BAND_COLOUR = "rgba(0,114,178,0.15)"
SIZE_EXTRAPOLATION = 3  # a law is drawn up to so many times the largest size
TOKENS_EXTRAPOLATION = 1.3  # and so many times beyond a size's shortest and longest runs
NARROW_AXIS_RATIO = 4  # an axis that spans less is too narrow for ticks at 1, 2 and 5
HEIGHT = 380  # pixels


class _LogLogPlot:
    """Gathers the traces of a figure whose axes are both logarithmic, and fits those axes to them."""

    def __init__(self) -> None:
        self._traces: list[PlotlyJson] = []
        self._x_values: list[float] = []
        self._y_values: list[float] = []

    def add(self, x_values: list[float], y_values: list[float], style: PlotlyJson) -> None:
        """Add one trace."""
        self._traces.append({"x": x_values, "y": y_values, **style})
        self._x_values += x_values
        self._y_values += y_values

    def figure(self, x_title: str, y_title: str) -> Figure:
        """Return the figure of all traces so far."""
        layout: PlotlyJson = {
            "xaxis": _magnitude_axis(x_title, self._x_values),
            "yaxis": _magnitude_axis(y_title, self._y_values),
            "showlegend": True,
        }
        return Figure(data=self._traces, layout=layout, height=HEIGHT)


def law_figures(fit: Fit) -> list[Figure]:
    """Return the figures of the loss law, and one for the law of each tuned setting."""
    metric = fit.ladder.score
    figures = [_against_size(fit, fit.points, fit.loss_law, metric, with_interval=True)]
    if not fit.tokens_trend:
        figures.append(_against_tokens(fit, fit.points, fit.loss_law, metric))
    for key, law in fit.setting_laws.items():
        points = tuning.best_values(fit.ladder, key)
        if fit.tokens_trend:
            figures.append(_against_size(fit, points, law, f"best {key}"))
        else:
            figures.append(_against_tokens(fit, points, law, f"best {key}"))
    return figures


def _against_tokens(fit: Fit, points: list[Point], law: Law, title: str) -> Figure:
    """Return a figure of the points and their law against the tokens, with a line for each size."""
    plot = _LogLogPlot()
    for size, colour in zip(fit.ladder.sizes, itertools.cycle(SIZE_COLOURS)):
        size_points = [point for point in points if point.size == size]
        if not size_points:
            continue
        shortest = size_points[0].tokens / TOKENS_EXTRAPOLATION
        longest = size_points[-1].tokens * TOKENS_EXTRAPOLATION
        lengths = numpy.geomspace(shortest, longest, num=30).tolist()
        plot.add(lengths, [law(size, tokens) for tokens in lengths], _line_style(colour))
        plot.add(
            [point.tokens for point in size_points],
            [point.value for point in size_points],
            _mark_style(size_points, format_magnitude(size), colour),
        )
    return plot.figure("tokens", title)


def _against_size(fit: Fit, points: list[Point], law: Law, title: str, with_interval: bool = False) -> Figure:
    """Return a figure of each size's longest run and the law against the size, with the loss's interval if asked.

    The law is drawn along the ladder's own lengths if each size has one, and otherwise at the longest length.
    """
    sizes = numpy.geomspace(fit.ladder.sizes[0], SIZE_EXTRAPOLATION * fit.ladder.sizes[-1], num=40).tolist()
    if fit.tokens_trend:
        runs = [(size, fit.tokens_trend.tokens(size)) for size in sizes]
        legend = "the law"
    else:
        longest = max(point.tokens for point in points)
        runs = [(size, longest) for size in sizes]
        legend = f"the law at {format_magnitude(longest)} tokens"

    plot = _LogLogPlot()
    if with_interval:
        bounds = [fit.interval(size, tokens) for size, tokens in runs]
        # The band's outline goes along the lower bounds, and back along the upper ones.
        outline = [bound.low for bound in bounds] + [bound.high for bound in reversed(bounds)]
        fill: PlotlyJson = {"fill": "toself", "fillcolor": BAND_COLOUR, "hoverinfo": "skip"}
        plot.add([*sizes, *reversed(sizes)], outline, _line_style(BAND_COLOUR, "its interval") | fill)
    plot.add(sizes, [law(size, tokens) for size, tokens in runs], _line_style(BLUE, legend))
    longest_runs = list({point.size: point for point in points}.values())  # the points are ordered by length
    plot.add(
        [point.size for point in longest_runs],
        [point.value for point in longest_runs],
        _mark_style(longest_runs, "each size's longest run", ORANGE),
    )
    return plot.figure("size", title)


def transfer_figure(transfer: SettingTransfer, objective: Objective) -> Figure:
    """Return a figure of the score against a setting, with a line for each size and a star at its best value."""
    traces: list[PlotlyJson] = []
    all_scores: list[float] = []
    for trials, colour in zip(transfer.sizes, itertools.cycle(SIZE_COLOURS)):
        values = sorted(trials.by_value)
        scores = [objective.to_score(trials.loss(value)) for value in values]
        style = _line_style(colour, label(format_params(trials.size), limit=60))
        traces.append({"x": values, "y": scores, **style, "mode": "lines+markers"})
        all_scores += scores
    best_scores = [objective.to_score(trials.loss(trials.best_value)) for trials in transfer.sizes]
    traces.append(
        {"x": transfer.best_values, "y": best_scores, "mode": "markers", "marker": BEST_MARKER, "name": "best"}
    )

    grid = sorted(set(transfer.axis.values))
    layout: PlotlyJson = {
        "xaxis": {
            "title": {"text": label(transfer.axis.key + held_choices(transfer), limit=90)},
            "tickvals": grid,
            "ticktext": [label(value) for value in grid],
            "type": "log" if grid[0] > 0 else "linear",
        },
        "yaxis": score_axis(objective.metric, all_scores, keep_in_view=best_scores),
        "showlegend": True,
    }
    return Figure(data=traces, layout=layout, height=HEIGHT)


def _magnitude_axis(title: str, values: Sequence[float]) -> PlotlyJson:
    """Return a log axis that covers these values, with ticks such as 300M and 1B."""
    low = min(values)
    high = max(values)
    if high < NARROW_AXIS_RATIO * low:
        ticks = sorted({float(f"{tick:.3g}") for tick in numpy.geomspace(low, high, num=5)})
    else:
        ticks = log_tick_values(low, high)
    return {
        "type": "log",
        "tickvals": ticks,
        "ticktext": [format_magnitude(tick) for tick in ticks],
        "title": {"text": label(title)},
    }


def _line_style(colour: str, legend: str = "") -> PlotlyJson:
    """Return the style of a line, which shows in the legend only if it has a name there."""
    return {
        "mode": "lines",
        "line": {"color": colour, "width": 1.5},
        "name": legend,
        "showlegend": bool(legend),
        "hoverinfo": "x+y",
    }


def _mark_style(points: Sequence[Point], legend: str, colour: str) -> PlotlyJson:
    """Return the style of the marks for these points, which show their size and their tokens on hover."""
    hover_texts = [f"size {format_magnitude(point.size)}, {format_magnitude(point.tokens)} tokens" for point in points]
    return {
        "name": legend,
        "mode": "markers",
        "marker": {"color": colour, "size": 9},
        "hovertext": hover_texts,
        "hoverinfo": "y+text",
    }
