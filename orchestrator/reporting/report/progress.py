"""The figures with time along them: learning curves and the slots' timeline."""

import bisect
import itertools
import math
from collections.abc import Sequence

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.reporting.report import drawing
from orchestrator.reporting.report.drawing import LEADERS, STATE_COLOURS, Figure, Trace, describe

POINTS = 200  # on one curve
BARS = 200
# The leaders' curves take the bright colours.
MUTED = {"completed": "#8fa3b8", "pruned": "#8a6d4b", "paused": "#b9a66b", "running": "#5f9e8a"}
MUTED |= {"cancelled": "#6f7782", "failed": "#c0392b", "diverged": "#7b3294"}
TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def _points(item: ScoredTrial, metric: str) -> list[tuple[int, float]]:
    points = [(x.step, x.metrics[metric]) for x in item.trial.reports if math.isfinite(x.metrics.get(metric, math.nan))]
    if len(points) <= POINTS:
        return points
    scoring = item.report.step if item.report else None
    stride = math.ceil(len(points) / POINTS)
    return [x for at, x in enumerate(points) if at % stride == 0 or at == len(points) - 1 or x[0] == scoring]


def _lines(items: Sequence[ScoredTrial], metric: str, keys: list[str], name: str, colour: str, width: float) -> Trace:
    """Many curves as one trace, with gaps between them. A dot marks where each ends."""
    trace: Trace = {"x": [], "y": [], "hovertext": [], "marker": {"size": []}}
    for item in items:
        points, text = _points(item, metric), describe(item, keys)
        trace["x"] += [*(step for step, _ in points), None]
        trace["y"] += [*(value for _, value in points), None]
        trace["hovertext"] += [*[text if width > 1 else item.trial.id] * (len(points) - 1), text, ""]
        trace["marker"]["size"] += [*[0] * (len(points) - 1), 4 + width, 0]
    trace["marker"] |= {"line": {"width": 0}, "opacity": 1}
    style = {"line": {"color": colour, "width": width}, "opacity": 1 if len(items) < 30 else 0.6}
    return trace | style | {"name": name, "mode": "lines+markers", "hoverinfo": "x+y+text"}


def curves(analysis: Analysis, items: Sequence[ScoredTrial], metric: str) -> Figure:
    leaders = [item for item in items[: len(LEADERS)] if item.tier == 0]
    others = drawing.by_state(items[len(leaders) :])
    data = [
        _lines(group, metric, analysis.keys, f"{state} ({len(group):,})", MUTED[state], 1)
        for state, group in others.items()
    ]
    for place, item in reversed(list(enumerate(leaders))):
        trace = _lines([item], metric, analysis.keys, f"#{place + 1} {item.trial.id}", LEADERS[place], 2.5)
        data.append(trace | {"legendrank": place})
    scores = [value for trace in data for value in trace["y"] if value is not None]
    keep = [item.report.metrics[metric] for item in leaders if item.report]
    yaxis = drawing.score_axis(metric, scores, [score for score in keep if score in scores])
    steps = sorted({step for trace in data for step in trace["x"] if step is not None})
    xaxis = {"title": {"text": "step"}} | ({"tickvals": steps} if len(steps) <= drawing.TICKS else {})
    return Figure(data, {"xaxis": xaxis, "yaxis": yaxis, "showlegend": True}, 400)


def _as_strokes(bars: Trace, width: float) -> Trace:
    """Plotly widens each bar to whole pixels, so among thousands the last state drawn would hide the others."""
    return {
        "x": [x for start, length in zip(bars["base"], bars["x"], strict=True) for x in (start, start + length, None)],
        "y": [y for slot in bars["y"] for y in (slot, slot, None)],
        "hovertext": [text for text in bars["hovertext"] for _ in range(3)],
        "line": {"color": bars["marker"]["color"], "width": width, "simplify": False},
        "name": bars["name"],
        "mode": "lines",
        "hoverinfo": "text",
    }


def timeline(analysis: Analysis) -> Figure | None:
    """The pauses between runs of the sweep are left out, so that days of rest do not hide minutes of work."""
    starts = [start for start, _ in analysis.run_spans]
    offsets = [0.0, *itertools.accumulate(end - start for start, end in analysis.run_spans)]
    unit, size = next((x for x in TIME_UNITS if offsets[-1] >= 3 * x[1]), TIME_UNITS[-1])
    data: list[Trace] = []
    slots: set[int] = set()
    for state, items in drawing.by_state(analysis.results.ranking.order).items():
        spans = [(item.trial, span) for item in items for span in item.trial.spans]
        slots |= {span.slot for _, span in spans}
        run_spans = [max(bisect.bisect_right(starts, span.start) - 1, 0) for _, span in spans]
        bars = {
            "base": [(offsets[at] + x.start - starts[at]) / size for at, (_, x) in zip(run_spans, spans, strict=True)],
            "x": [((span.end or trial.last_heard) - span.start) / size for trial, span in spans],
            "y": [span.slot for _, span in spans],
            "hovertext": [f"<b>{trial.id}</b> {state}" for trial, _ in spans],
        }
        outline = {"color": "white", "width": 1}
        style = {"marker": {"color": STATE_COLOURS[state], "line": outline}, "width": 0.7, "hoverinfo": "text"}
        data += [{"type": "bar", "orientation": "h", "name": state, **bars, **style}] if spans else []
    if not data:
        return None
    height = min(130 + 26 * len(slots), 560)
    if sum(len(bars["x"]) for bars in data) > BARS:
        data = [_as_strokes(bars, 0.7 * (height - 100) / len(slots)) for bars in data]
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "width": 1}}
    layout = {
        "xaxis": {"title": {"text": unit}, "rangemode": "tozero"},
        "yaxis": {
            "title": {"text": "slot"},
            "range": [max(slots) + 0.5, -0.5],
            "dtick": len(slots) // 20 + 1,
            "showgrid": False,
        },
        "shapes": [line | {"x0": offset / size, "x1": offset / size} for offset in offsets[1:-1]],
    }
    return Figure(data, layout | {"barmode": "overlay", "showlegend": True}, height)
