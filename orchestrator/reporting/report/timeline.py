"""Draws which trial ran in which slot, and when.

A slot is the place of one worker group, which runs one trial at a time. An attempt is one stay of a trial in a slot. A
run is one `sweep run` command.
"""

import bisect
import itertools
from typing import NamedTuple

from orchestrator.analysis.time_use import run_spans
from orchestrator.core.history import History
from orchestrator.core.trial_record import Span, TrialRecord
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting.report.drawing import STATE_COLOURS, Figure, PlotlyJson, by_state

MAX_BARS = 200  # more attempts than this are drawn as strokes
BAR_THICKNESS = 0.7  # as a fraction of a slot's row
SECONDS_BY_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}
MIN_UNITS = 3  # the axis takes the largest unit of which it spans at least this many
MAX_HEIGHT = 560  # pixels
MARGIN_HEIGHT = 100  # the pixels above and below the rows


class _Bar(NamedTuple):
    """One attempt of a trial, in the units of the time axis."""

    start: float
    length: float
    slot: int
    hover_text: str


class _TimeAxis:
    """The time during which a sweep ran. The pauses between its runs are left out, so days of rest hide no work."""

    def __init__(self, history: History) -> None:
        runs = run_spans(history)
        self._run_starts = [run.start for run in runs]
        # The seconds that had been run before each run began, and last the total.
        self._seconds_before = [0.0, *itertools.accumulate(run.seconds for run in runs)]
        total_seconds = self._seconds_before[-1]
        fitting_units = [unit for unit, seconds in SECONDS_BY_UNIT.items() if total_seconds >= MIN_UNITS * seconds]
        self.unit = fitting_units[0] if fitting_units else "seconds"
        self._unit_seconds = SECONDS_BY_UNIT[self.unit]

    @property
    def run_boundaries(self) -> list[float]:
        """The places at which one run ends and the next begins."""
        return [seconds / self._unit_seconds for seconds in self._seconds_before[1:-1]]

    def bar(self, trial: TrialRecord, attempt: Span) -> _Bar:
        """Return the bar of one attempt. One that has not ended reaches to the trial's last sign of life."""
        run_index = max(bisect.bisect_right(self._run_starts, attempt.start) - 1, 0)
        start_seconds = self._seconds_before[run_index] + attempt.start - self._run_starts[run_index]
        end_time = attempt.end or trial.last_heard
        return _Bar(
            start=start_seconds / self._unit_seconds,
            length=(end_time - attempt.start) / self._unit_seconds,
            slot=attempt.slot,
            hover_text=f"<b>{trial.id}</b> {trial.state}",
        )


def timeline(outcome: SweepOutcome) -> Figure | None:
    """Return a figure with a row for each slot and a bar for each attempt, or None if no trial has started."""
    time_axis = _TimeAxis(outcome.history)
    bars_by_state: dict[str, list[_Bar]] = {}
    for state, group in by_state(outcome.ranking.order).items():
        bars = [time_axis.bar(scored.trial, attempt) for scored in group for attempt in scored.trial.spans]
        if bars:
            bars_by_state[state] = bars
    all_bars = [bar for bars in bars_by_state.values() for bar in bars]
    if not all_bars:
        return None

    slots = {bar.slot for bar in all_bars}
    height = min(130 + 26 * len(slots), MAX_HEIGHT)
    if len(all_bars) > MAX_BARS:
        stroke_width = BAR_THICKNESS * (height - MARGIN_HEIGHT) / len(slots)
        traces = [_stroke_trace(state, bars, stroke_width) for state, bars in bars_by_state.items()]
    else:
        traces = [_bar_trace(state, bars) for state, bars in bars_by_state.items()]
    dotted_line: PlotlyJson = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "width": 1}}
    layout: PlotlyJson = {
        "xaxis": {"title": {"text": time_axis.unit}, "rangemode": "tozero"},
        "yaxis": {
            "title": {"text": "slot"},
            "range": [max(slots) + 0.5, -0.5],
            "dtick": len(slots) // 20 + 1,
            "showgrid": False,
        },
        "shapes": [dotted_line | {"x0": boundary, "x1": boundary} for boundary in time_axis.run_boundaries],
        "barmode": "overlay",
        "showlegend": True,
    }
    return Figure(data=traces, layout=layout, height=height)


def _bar_trace(state: str, bars: list[_Bar]) -> PlotlyJson:
    """Return the attempts of all trials in one state as horizontal bars."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": state,
        "base": [bar.start for bar in bars],
        "x": [bar.length for bar in bars],
        "y": [bar.slot for bar in bars],
        "hovertext": [bar.hover_text for bar in bars],
        "marker": {"color": STATE_COLOURS[state], "line": {"color": "white", "width": 1}},
        "width": BAR_THICKNESS,
        "hoverinfo": "text",
    }


def _stroke_trace(state: str, bars: list[_Bar], width: float) -> PlotlyJson:
    """Return the attempts of all trials in one state as thick lines.

    Plotly widens each bar to whole pixels, so among thousands of bars the last state drawn would hide the others.
    """
    times: list[float | None] = []
    slots: list[int | None] = []
    hover_texts: list[str] = []
    for bar in bars:
        times += [bar.start, bar.start + bar.length, None]  # None makes the gap to the next stroke
        slots += [bar.slot, bar.slot, None]
        hover_texts += [bar.hover_text] * 3
    return {
        "x": times,
        "y": slots,
        "hovertext": hover_texts,
        "line": {"color": STATE_COLOURS[state], "width": width, "simplify": False},
        "name": state,
        "mode": "lines",
        "hoverinfo": "text",
    }
