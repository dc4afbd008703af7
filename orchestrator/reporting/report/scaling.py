"""The figures of a ladder, on log axes, and of a setting against the size."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from orchestrator.analysis import transfer
from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.scaling.laws import Point
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import format_magnitude, format_params
from orchestrator.reporting.report.drawing import (
    BEST_MARKER,
    BLUE,
    GREEN,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    Figure,
    Trace,
    label,
    log_ticks,
    score_axis,
)

COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED)
BEYOND = 3  # times the largest size, up to which a law is drawn


def _log_axis(title: str, numbers: Sequence[float]) -> dict[str, Any]:
    low, high = min(numbers), max(numbers)
    if high < 4 * low:  # too narrow for ticks at 1, 2 and 5
        ticks = sorted({float(f"{x:.3g}") for x in numpy.geomspace(low, high, 5)})
    else:
        ticks = log_ticks(low, high)["tickvals"]
    return {
        "type": "log",
        "tickvals": ticks,
        "ticktext": list(map(format_magnitude, ticks)),
        "title": {"text": label(title)},
    }


def _figure(data: list[Trace], across: str, up: str) -> Figure:
    x, y = ([value for trace in data for value in trace[name]] for name in "xy")
    return Figure(data, {"xaxis": _log_axis(across, x), "yaxis": _log_axis(up, y), "showlegend": True}, 380)


def _marks(points: Sequence[Point], across: int, name: str, colour: str) -> Trace:
    hover = [f"size {format_magnitude(x.size)}, {format_magnitude(x.tokens)} tokens" for x in points]
    trace = {"x": [x[across] for x in points], "y": [x.value for x in points], "name": name, "mode": "markers"}
    return trace | {"marker": {"color": colour, "size": 9}, "hovertext": hover, "hoverinfo": "y+text"}


def _line(x: Sequence[float], y: Sequence[float], colour: str, name: str = "") -> Trace:
    trace = {"x": list(x), "y": list(y), "mode": "lines", "line": {"color": colour, "width": 1.5}}
    return trace | {"name": name, "showlegend": bool(name), "hoverinfo": "x+y"}


def _by_size(fit: Fit, points: list[Point], law: Any, title: str) -> Figure:
    """Against the tokens, with a line for each size."""
    data = []
    for size, colour in zip(fit.ladder.sizes, itertools.cycle(COLOURS)):
        if own := [x for x in points if x.size == size]:
            lengths = numpy.geomspace(own[0].tokens / 1.3, own[-1].tokens * 1.3, 30).tolist()
            data += [
                _line(lengths, [law(size, x) for x in lengths], colour),
                _marks(own, 1, format_magnitude(size), colour),
            ]
    return _figure(data, "tokens", title)


def _over_sizes(fit: Fit, points: list[Point], law: Any, title: str, band: bool = False) -> Figure:
    """Against the size: along the ladder's own lengths, or else at the longest that it has."""
    sizes = numpy.geomspace(fit.ladder.sizes[0], BEYOND * fit.ladder.sizes[-1], 40).tolist()
    longest = max(x.tokens for x in points)
    places = [(size, fit.line.tokens(size) if fit.line else longest) for size in sizes]
    data = []
    if band:
        low, high = zip(*(fit.interval(*place) for place in places), strict=True)
        edge = _line([*sizes, *reversed(sizes)], [*low, *reversed(high)], "rgba(0,114,178,0.15)", "its interval")
        data.append(edge | {"fill": "toself", "fillcolor": "rgba(0,114,178,0.15)", "hoverinfo": "skip"})
    name = "the law" + f" at {format_magnitude(longest)} tokens" * (not fit.line)
    marks = _marks(list({x.size: x for x in points}.values()), 0, "each size's longest run", ORANGE)
    data += [_line(sizes, [law(*place) for place in places], BLUE, name), marks]
    return _figure(data, "size", title)


def laws(fit: Fit) -> list[Figure]:
    figures = [_over_sizes(fit, fit.points, fit.loss, fit.ladder.score, band=True)]
    figures += [] if fit.line else [_by_size(fit, fit.points, fit.loss, fit.ladder.score)]
    draw = _over_sizes if fit.line else _by_size
    return figures + [draw(fit, fit.best_values(key), law, f"best {key}") for key, law in fit.settings.items()]


def crossing(analysis: Analysis, found: transfer.Crossing) -> Figure:
    objective, data, scores, stars = analysis.results.objectives[0], list[Trace](), list[float](), list[float]()
    for (size, tried), best, colour in zip(found.sizes, found.best, itertools.cycle(COLOURS)):
        own = {value: objective.sign * transfer.loss_of(tried[value]) for value in sorted(tried)}
        data.append(
            _line(list(own), list(own.values()), colour, label(format_params(size), 60)) | {"mode": "lines+markers"}
        )
        scores, stars = [*scores, *own.values()], [*stars, own[best]]
    data.append({"x": found.best, "y": stars, "mode": "markers", "marker": BEST_MARKER, "name": "best"})
    ticks = sorted(set(found.axis.values))
    across = {"title": {"text": label(found.axis.key + transfer.held_text(found), 90)}, "tickvals": ticks}
    across |= {"ticktext": list(map(label, ticks)), "type": "log" if ticks[0] > 0 else "linear"}
    return Figure(
        data, {"xaxis": across, "yaxis": score_axis(objective.metric, scores, stars), "showlegend": True}, 380
    )
