"""Chooses the scale, the range and the ticks of a figure's axes."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.stored_axes import distinct, fit_on_a_scale
from orchestrator.core.values import exact_json, format_param
from orchestrator.reporting.report.drawing import PlotlyJson, label

USUAL_TICKS = 8
MAX_LISTED_TICKS = 16
MAX_TICK_LENGTH = 22  # characters
LOG_SCORE_RATIO = 50  # positive scores that span this ratio go on a log scale
MAX_DECADE = 307  # ten to a higher power would overflow
OUTLIER_FENCE = 8  # a score this many interquartile ranges from the middle half lies outside the first view
MIN_SCORES_FOR_FENCE = 8


def log_tick_values(low: float, high: float) -> list[float]:
    """Return round values for the ticks of a log axis. The more decades it spans, the fewer ticks each gets."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    if len(decades) > 5:
        digits = [1]
    elif len(decades) > 3:
        digits = [1, 3]
    else:
        digits = [1, 2, 5]
    stride = len(decades) // USUAL_TICKS + 1
    ticks = [float(f"{digit}e{decade}") for decade in decades[::stride] for digit in digits]
    return [tick for tick in ticks if 0 < tick < math.inf]


def log_axis(low: float, high: float) -> PlotlyJson:
    """Return a log axis with each tick's number in full. Plotly's own show bare digits between the decades."""
    ticks = log_tick_values(low, high)
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def score_axis(title: str, scores: Sequence[float], keep_in_view: Sequence[float] = ()) -> PlotlyJson:
    """Return an axis for scores, on which a few exploding trials do not flatten the rest.

    Outliers are left outside the initial range, except for the scores in `keep_in_view`. Positive scores that span a
    wide ratio get a log scale.
    """
    axis: PlotlyJson = {"title": {"text": label(title)}}
    if not scores:
        return axis
    is_log = min(scores) > 0 and max(scores) > LOG_SCORE_RATIO * min(scores)
    to_position = math.log10 if is_log else float
    positions = [to_position(score) for score in scores]
    in_view = _without_outliers(positions) + [to_position(score) for score in keep_in_view]
    low = min(in_view)
    high = max(in_view)
    hides_outliers = (low, high) != (min(positions), max(positions))

    if is_log and high - low < 1:  # only the outliers spanned a wide ratio, so a linear scale is better
        low = 10**low
        high = 10**high
    elif is_log:
        axis |= log_axis(10**low, 10 ** min(high, MAX_DECADE))
    if hides_outliers and high > low:
        margin = (high - low) / 20
        axis["range"] = [low - margin, high + margin]
    return axis


def _without_outliers(positions: list[float]) -> list[float]:
    """Return the positions inside the fence around their middle half, or all if there are too few to tell."""
    if len(positions) < MIN_SCORES_FOR_FENCE:
        return positions
    lower_quartile, _, upper_quartile = statistics.quantiles(positions)
    fence = OUTLIER_FENCE * (upper_quartile - lower_quartile)
    if not fence:  # the middle half are all equal, so any other score would count as an outlier
        return positions
    return [position for position in positions if lower_quartile - fence <= position <= upper_quartile + fence]


class ParamScale:
    """Says where the values of one axis of the space are drawn.

    Attributes:
        values: The distinct values that trials have. Numbers are in order, and others are as the spec lists them.
        is_listed: Whether a value is drawn at its index in `values`. Otherwise a number is its own coordinate.
    """

    def __init__(self, analysis: Analysis, key: str) -> None:
        self.key = key
        axes = analysis.axes(key)
        values = distinct(record.params[key] for record in analysis.outcome.records if key in record.params)
        if fit_on_a_scale(values):
            self.values = sorted(values)
            self.is_listed = all(axis.is_listed for axis in axes) and len(values) <= USUAL_TICKS
            self._is_log = not self.is_listed and min(values) > 0 and any(axis.is_log_scale for axis in axes)
        else:
            index_in_spec = {exact_json(value): index for axis in axes for index, value in enumerate(axis.values)}
            self.values = sorted(values, key=lambda value: index_in_spec.get(exact_json(value), math.inf))
            self.is_listed = True
            self._is_log = False
        self._indices: dict[str, int] = {}
        if self.is_listed:
            self._indices = {exact_json(value): index for index, value in enumerate(self.values)}

    def position(self, value: Any) -> float:
        """Return the coordinate at which a value is drawn."""
        position: float = self._indices[exact_json(value)] if self.is_listed else value
        return position

    def relative_position(self, value: object) -> float:
        """Return how far along the scale a value lies, from 0 at the first value to 1 at the last."""
        transform = math.log if self._is_log else float
        low = transform(self.position(self.values[0]))
        high = transform(self.position(self.values[-1]))
        if high > low:
            return (transform(self.position(value)) - low) / (high - low)
        return 0.5

    def ticks(self) -> list[Any]:
        """Return the values to label: evenly spaced ones of a list, or the ends and the middle of a range."""
        if self.is_listed:
            stride = (len(self.values) - 1) // MAX_LISTED_TICKS + 1
            return self.values[::stride]
        low = self.values[0]
        high = self.values[-1]
        middle = math.sqrt(low) * math.sqrt(high) if self._is_log else (low + high) / 2
        if all(isinstance(value, int) for value in self.values):
            middle = round(middle)
        return distinct([low, middle, high])

    def axis(self) -> PlotlyJson:
        """Return the figure's axis for this scale."""
        axis: PlotlyJson = {"title": {"text": label(self.key)}}
        if self.is_listed:
            ticks = self.ticks()
            axis["tickvals"] = [self.position(value) for value in ticks]
            axis["ticktext"] = [label(format_param(self.key, value), MAX_TICK_LENGTH) for value in ticks]
            axis["range"] = [-0.5, len(self.values) - 0.5]
            axis["showgrid"] = False
        elif self._is_log:
            axis |= log_axis(self.values[0], self.values[-1])
        return axis
