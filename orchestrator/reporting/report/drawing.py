"""Holds what all figures share: colours, labels, and the sampling of trials.

A figure is Plotly's JSON. It is built as plain data, since Plotly's own classes are slow to validate it.
"""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.core.formatting import printable
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param, format_value

Item = TypeVar("Item")
PlotlyJson = dict[str, object]  # a trace, a layout, or a part of one

# These are Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"

GREY = "#a3abb5"
INK = "#1b2430"
STATE_COLOURS = {  # in drawing order, so that completed trials lie on top
    "pruned": GREY,
    "cancelled": SKY,
    "paused": ORANGE,
    "running": GREEN,
    "failed": RED,
    "diverged": PURPLE,
    "completed": BLUE,
}
BEST_MARKER: PlotlyJson = {"symbol": "star", "size": 15, "color": ORANGE, "line": {"color": INK, "width": 1}}
MAX_HOVER_KEYS = 12
MAX_OPAQUE_LINES = 29  # more lines than this in one trace are drawn translucent


@dataclass(kw_only=True)
class Figure:
    """One plot, as the page's script hands it to Plotly."""

    data: list[PlotlyJson]  # the traces. A later one is drawn over an earlier one
    layout: PlotlyJson
    height: int = 340  # in pixels


def label(value: object, limit: int = 40) -> str:
    """Return a value as short text for a plot. Plotly reads tags in its labels, so the text is escaped."""
    return html.escape(printable(format_value(value, limit)), quote=False)


def hover_text(trial: TrialRecord, keys: Sequence[str]) -> str:
    """Return what hovering over a trial shows: its id, its state, and its values for these keys."""
    lines = [f"<b>{trial.id}</b> {trial.state}"]
    for key in keys[:MAX_HOVER_KEYS]:
        if key in trial.params:
            lines.append(f"{label(key)} = {label(format_param(key, trial.params[key]))}")
    if trial.changes:
        lines.append("These were its first values. They changed in mid-run.")
    return "<br>".join(lines)


def sample(items: Sequence[Item], limit: int) -> list[Item]:
    """Thin the items out to at most `limit`, in the same order. The limit must be 2 or more.

    A quarter of the limit goes to the first items, so that a ranking keeps all of its best. The rest goes to evenly
    spaced items, which include the last one.
    """
    if len(items) <= limit:
        return list(items)
    head_count = limit // 4
    tail = items[head_count:]
    spaced_count = limit - head_count
    spaced = [tail[index * (len(tail) - 1) // (spaced_count - 1)] for index in range(spaced_count)]
    return [*items[:head_count], *spaced]


def by_state(trials: Iterable[ScoredTrial]) -> dict[str, list[ScoredTrial]]:
    """Group trials by their state, in drawing order. Pending trials are left out."""
    groups: dict[str, list[ScoredTrial]] = {state: [] for state in STATE_COLOURS}
    for scored in trials:
        if scored.trial.state in groups:
            groups[scored.trial.state].append(scored)
    return {state: group for state, group in groups.items() if group}
