"""What the figures share. A figure is Plotly's JSON, built as plain data since its classes are slow to check."""

import html
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import printable
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.values import exact_json, format_param, format_value, is_number
from orchestrator.outcomes.stored_axes import distinct

Item = TypeVar("Item")
Trace = dict[str, Any]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
GREY, INK = "#a3abb5", "#1b2430"
LEADERS = (BLUE, ORANGE, GREEN, PURPLE)
STATE_COLOURS = {
    "pruned": GREY,
    "cancelled": SKY,
    "paused": ORANGE,
    "running": GREEN,
    "failed": RED,
    "diverged": PURPLE,
    "completed": BLUE,
}
BEST_MARKER = {"symbol": "star", "size": 15, "color": ORANGE, "line": {"color": INK, "width": 1}}
LOG_RATIO = 50  # positive scores that span this ratio go on a log scale
FENCE = 8  # a score this many quartile ranges from the middle half lies outside the first view
TICKS = 8


@dataclass
class Figure:
    data: list[Trace]
    layout: dict[str, Any]
    height: int = 340


def label(value: Any, limit: int = 40) -> str:
    """Plotly reads tags in its labels, so users' text is escaped for it as well as for the page."""
    return html.escape(printable(format_value(value, limit)), quote=False)


def describe(item: ScoredTrial, keys: Sequence[str]) -> str:
    """What hovering over a trial shows."""
    params = item.trial.params
    lines = [f"{label(key)} = {label(format_param(key, params[key]))}" for key in keys[:12] if key in params]
    lines += ["These were its first values. They changed in mid-run."] * bool(item.trial.changes)
    return "<br>".join([f"<b>{item.trial.id}</b> {item.trial.state}", *lines])


def sample(items: Sequence[Item], limit: int) -> list[Item]:
    """The first quarter of the limit as they come, and the rest evenly spaced down to the last."""
    if len(items) <= limit:
        return list(items)
    head = limit // 4
    rest, room = items[head:], limit - head
    return [*items[:head], *(rest[at * (len(rest) - 1) // (room - 1)] for at in range(room))]


def sampled(shown: int, total: int) -> str:
    return f" Of {total:,} trials, {shown:,} are drawn: the best, and an even sample of the rest." * (shown < total)


def by_state(items: Iterable[ScoredTrial]) -> dict[str, list[ScoredTrial]]:
    """In drawing order, so that completed trials lie on top."""
    groups: dict[str, list[ScoredTrial]] = {state: [] for state in STATE_COLOURS}
    for item in items:
        groups.setdefault(item.trial.state, []).append(item)
    return {state: group for state, group in groups.items() if group and state in STATE_COLOURS}


def log_ticks(low: float, high: float) -> dict[str, Any]:
    """Whole numbers at each tick: Plotly's own show bare digits between the decades."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    digits = (1,) if len(decades) > 5 else (1, 3) if len(decades) > 3 else (1, 2, 5)
    ticks = [float(f"{digit}e{power}") for power in decades[:: len(decades) // TICKS + 1] for digit in digits]
    ticks = [tick for tick in ticks if 0 < tick < math.inf]
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def score_axis(title: str, scores: Sequence[float], keep: Sequence[float] = ()) -> dict[str, Any]:
    """A scale on which a few exploding trials do not flatten the rest. The scores in `keep` stay in view."""
    axis: dict[str, Any] = {"title": {"text": label(title)}}
    if not scores:
        return axis
    log = min(scores) > 0 and max(scores) > LOG_RATIO * min(scores)
    scale = math.log10 if log else float
    points = usual = [scale(score) for score in scores]
    if len(points) >= 8:
        lower, _, upper = statistics.quantiles(points)
        if reach := FENCE * (upper - lower):
            usual = [x for x in points if lower - reach <= x <= upper + reach] + [scale(score) for score in keep]
    low, high = min(usual), max(usual)
    if log and high - low < 1:  # only the outliers asked for it
        log, low, high = False, 10**low, 10**high
    if log:
        axis |= log_ticks(10**low, 10 ** min(high, 307))
    if high > low and (min(usual), max(usual)) != (min(points), max(points)):
        axis["range"] = [low - (high - low) / 20, high + (high - low) / 20]
    return axis


class Scale:
    """Where the values of one axis of the space are drawn. Anything but numbers is drawn by its place in a list."""

    def __init__(self, analysis: Analysis, key: str) -> None:
        self.key, axes = key, analysis.axes(key)
        seen = distinct([record.params[key] for record in analysis.results.records if key in record.params])
        self.numeric = all(is_number(value) and abs(value) < 1e300 for value in seen)
        self.listed = not self.numeric or (all(axis.listed for axis in axes) and len(seen) <= TICKS)
        self.log = self.numeric and min(seen) > 0 and any(axis.log for axis in axes)
        written = {exact_json(value): at for axis in axes for at, value in enumerate(axis.values)}
        self.values = sorted(seen) if self.numeric else sorted(seen, key=lambda x: written.get(exact_json(x), math.inf))
        self._places = {exact_json(value): at for at, value in enumerate(self.values)} if self.listed else {}

    def place(self, value: Any) -> float:
        return self._places[exact_json(value)] if self.listed else value

    def share(self, value: Any) -> float:
        """From 0 at the first value to 1 at the last."""
        scale = math.log if self.log and not self.listed else float
        low, high, at = (scale(self.place(x)) for x in (self.values[0], self.values[-1], value))
        return (at - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[Any]:
        if self.listed:
            return self.values[:: (len(self.values) - 1) // (2 * TICKS) + 1]
        low, high = self.values[0], self.values[-1]
        middle = math.sqrt(low) * math.sqrt(high) if self.log else (low + high) / 2
        return distinct([low, round(middle) if all(isinstance(x, int) for x in self.values) else middle, high])

    def axis(self) -> dict[str, Any]:
        axis: dict[str, Any] = {"title": {"text": label(self.key)}}
        if self.listed:
            ticks = self.ticks()
            axis |= {
                "tickvals": [self.place(x) for x in ticks],
                "ticktext": [label(format_param(self.key, x), 22) for x in ticks],
            }
            return axis | {"range": [-0.5, len(self.values) - 0.5], "showgrid": False}
        return axis | (log_ticks(self.values[0], self.values[-1]) if self.log else {})
