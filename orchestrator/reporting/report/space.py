"""The figures that set scores against the axes of the space."""

import math
import random
from collections.abc import Sequence

from orchestrator.analysis.sweep_analysis import Analysis, stopped_early
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.reporting.report import drawing
from orchestrator.reporting.report.drawing import BEST_MARKER, BLUE, INK, STATE_COLOURS, Figure, Scale, describe, label

# From the worst trials to the best, which are drawn last: the share of the ranking that each band ends at.
BANDS = ((1.0, "the worse half", "#c4cbd4"), (0.5, "the better half", "#7fb9e0"), (0.15, "the best 15%", BLUE))
UNSET = -0.15  # where a line passes an axis that its trial does not have
UNSCORED_AT = 0.04  # the height of the strip of trials without a score


def _shape(item: ScoredTrial) -> dict[str, object]:
    return {"symbol": "circle-open", "opacity": 1, "line": {"width": 2}} if stopped_early(item.trial) else {}


def against(analysis: Analysis, items: Sequence[ScoredTrial], scale: Scale, metric: str) -> Figure:
    """Trials without a score are marked along the top, since where they lie is a finding too."""
    items = [item for item in items if scale.key in item.trial.params]
    jitter = random.Random(0)
    spread = 0.2 * (scale.listed and len(items) > 3 * len(scale.values))
    places = {x.trial.id: scale.place(x.trial.params[scale.key]) + jitter.uniform(-spread, spread) for x in items}

    def points(group: Sequence[ScoredTrial], name: str, marker: dict[str, object]) -> drawing.Trace:
        return {
            "x": [places[item.trial.id] for item in group],
            "y": [analysis.results.scores(item).get(metric, 0) for item in group],
            "hovertext": [describe(item, analysis.keys) for item in group],
            "name": name,
            "mode": "markers",
            "marker": marker,
            "hoverinfo": "y+text",
        }

    scored = [item for item in items if item.report and item.tier == 0]
    lost = [item for item in items if item.trial.state in ("failed", "diverged")]
    size = 8 if len(items) <= 200 else 4
    data = [
        points(group, state, {"color": STATE_COLOURS[state], "size": size, "opacity": 0.75} | _shape(group[0]))
        for state, group in drawing.by_state(scored).items()
    ]
    for state, group in drawing.by_state(lost).items():
        marks = points(group, state, {"color": STATE_COLOURS[state], "size": size, "symbol": "x"})
        data.append(marks | {"y": [0] * len(group), "yaxis": "y2", "hoverinfo": "text"})
    best = [item for item in scored if item.trial.id == analysis.results.best]
    data += [points(best, "best", BEST_MARKER)] if best else []
    scores = [analysis.results.scores(item)[metric] for item in scored]
    layout = {"xaxis": scale.axis(), "yaxis": drawing.score_axis(metric, scores, scores[:1]), "showlegend": True}
    if lost:
        layout["yaxis"] |= {"domain": [0, 1 - 2 * UNSCORED_AT]}  # type: ignore[operator]
        layout["yaxis2"] = {"domain": [1 - UNSCORED_AT, 1], "visible": False, "fixedrange": True}
    return Figure(data, layout)


def importance(shares: dict[str, float], metric: str) -> Figure:
    places = list(range(len(shares)))
    bars = {"type": "bar", "orientation": "h", "x": list(shares.values()), "y": places, "marker": {"color": BLUE}}
    bars |= {"text": [f"{share:.0%}" for share in shares.values()], "textposition": "outside", "hoverinfo": "skip"}
    layout = {
        "xaxis": {"title": {"text": f"importance for {label(metric)}"}, "tickformat": ".0%", "range": [0, 1.1]},
        "yaxis": {"tickvals": places, "ticktext": list(map(label, shares)), "autorange": "reversed", "showgrid": False},
    }
    return Figure([bars], layout, 100 + 30 * len(shares))


def parallel(
    analysis: Analysis, items: Sequence[ScoredTrial], ranked: Sequence[ScoredTrial], scales: Sequence[Scale]
) -> Figure:
    """Drawn as plain lines, because Plotly's own parallel coordinates need WebGL, which not every browser has."""
    results = analysis.results
    columns = [
        [scale.share(x.trial.params[scale.key]) if scale.key in x.trial.params else UNSET for x in items]
        for scale in scales
    ]
    ticks = [
        [(scale.share(x), label(x if scale.listed else _rounded(x), 18)) for x in scale.ticks()] for scale in scales
    ]
    for column, labels in zip(columns, ticks, strict=True):
        labels += [(UNSET, "not used")] * (UNSET in column)
    for objective in results.objectives:
        # By rank, so that a few bad scores do not squeeze the rest together.
        scores = [results.scores(item)[objective.metric] for item in items]
        ordered = sorted(set(scores))
        heights = {score: at / max(len(ordered) - 1, 1) for at, score in enumerate(ordered)}
        columns.append([heights[score] for score in scores])
        marks = {ordered[round(at * (len(ordered) - 1) / 4)] for at in range(5)}
        ticks.append([(heights[score], label(_rounded(score))) for score in marks])
    places = {item.trial.id: at / len(ranked) for at, item in enumerate(ranked)}

    def lines(chosen: Sequence[int], name: str, colour: str, width: float) -> drawing.Trace:
        return {
            "x": [x for _ in chosen for x in (*range(len(columns)), None)],
            "y": [y for at in chosen for y in (*(column[at] for column in columns), None)],
            "hovertext": [x for at in chosen for x in [describe(items[at], analysis.keys)] * (len(columns) + 1)],
            "name": name,
            "mode": "lines",
            "line": {"color": colour, "width": width},
            "hoverinfo": "text",
            "opacity": 1 if len(chosen) < 30 else 0.55,
        }

    data = []
    for (end, name, colour), start in zip(BANDS, [*(band[0] for band in BANDS[1:]), 0], strict=True):
        if chosen := [at for at, item in enumerate(items) if at and start <= places[item.trial.id] < end]:
            data.append(lines(chosen, name, colour, 1.5 if len(items) < 100 else 1))
    data.append(lines([0], "the best", drawing.ORANGE, 3))
    names = [*(scale.key for scale in scales), *(objective.metric for objective in results.objectives)]
    note = {
        "showarrow": False,
        "xanchor": "right",
        "xshift": -3,
        "bgcolor": "rgba(255,255,255,.85)",
        "font": {"size": 11},
    }
    rule = {"type": "line", "y0": 0, "y1": 1, "line": {"color": INK, "width": 1}}
    layout = {
        "xaxis": {
            "tickvals": list(range(len(names))),
            "ticktext": [label(name, 28) for name in names],
            "range": [-0.1 * len(names), len(names) - 1 + 0.05 * len(names)],
            "showgrid": False,
            "showline": False,
        },
        "yaxis": {"visible": False, "range": [min(map(min, columns)) - 0.05, 1.05]},
        "shapes": [rule | {"x0": at, "x1": at} for at in range(len(names))],
        "annotations": [note | {"x": at, "y": y, "text": text} for at, marks in enumerate(ticks) for y, text in marks],
    }
    return Figure(data, layout | {"showlegend": True}, 400)


def _rounded(number: float) -> float:
    return float(f"{number:.4g}") if isinstance(number, float) and math.isfinite(number) else number
