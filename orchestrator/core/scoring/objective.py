"""Defines what a sweep optimizes, and reads those values from a report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from orchestrator.core.config import Section, Text, key
from orchestrator.core.records import Report

Losses = tuple[float, ...]  # one for each objective, with its sign set so that lower is better
ScoredBy = Literal["min", "max", "last", ""]


class Objective(Section):
    """One metric to minimize or maximize, and the rule that turns its reports into a score."""

    minimize: Text | None = key(None, "The metric to make small. A list of objectives asks for a Pareto front.")
    maximize: Text | None = key(None, "The metric to make large.")
    at: Literal["best", "last"] = key(
        "best", "Which of a trial's reports gives its score. If not written, only those with weights count."
    )
    series: Text | None = key(None, "Which of a program's series of that name counts. By default the evident one.")
    smooth: PositiveInt = key(1, "Score and judge by the mean of the last this many reports.")
    target: float | None = key(None, "The sweep ends when a trial reaches this score.")

    @model_validator(mode="after")
    def _require_one_direction(self) -> Self:
        if bool(self.minimize) == bool(self.maximize):
            raise ValueError("must be {minimize: METRIC} or {maximize: METRIC}, or a list of those")
        return self

    @property
    def metric(self) -> str:
        """The name of the metric, whichever the direction."""
        return self.minimize or self.maximize or ""

    @property
    def is_at_written(self) -> bool:
        """Whether the spec says which report gives the score. If not, that depends on when the program saves."""
        return "at" in self.model_fields_set

    @property
    def sign(self) -> int:
        """The factor that turns a score into a loss, for which lower is better."""
        return 1 if self.minimize else -1

    def to_score(self, loss: float) -> float:
        """Turn a loss back into the metric's own value."""
        return self.sign * loss + 0.0  # adding zero turns -0.0 into 0.0

    def stored(self) -> dict[str, object]:
        """Return the objective as the ledger records it, without a `smooth`, an `at` or a `series` that is not set."""
        left_out = set() if self.smooth > 1 else {"smooth"}
        if not self.is_at_written:
            left_out.add("at")
        if self.series is None:
            left_out.add("series")
        return self.model_dump(exclude=left_out)


def scoring_rules(objectives: Sequence[Objective]) -> list[dict[str, object]]:
    """Return all that decides how the objectives score a trial, which leaves out their targets."""
    return [objective.model_dump(exclude={"target"}, exclude_defaults=True) for objective in objectives]


def scored_by(objectives: Sequence[Objective]) -> ScoredBy:
    """Tell whether a trial's score is the least, the greatest or the last value that it reports.

    The answer is empty with several objectives or with smoothing, where no single reported value is the score.
    """
    first = objectives[0]
    if len(objectives) > 1 or first.smooth > 1:
        return ""
    if first.at == "last":
        return "last"
    return "min" if first.minimize else "max"


def report_losses(report: Report, objectives: Sequence[Objective]) -> Losses | None:
    """Return the report's loss for each objective, or None if any is missing or not finite."""
    losses = []
    for objective in objectives:
        value = report.metrics.get(objective.metric, math.nan)
        if not math.isfinite(value):
            return None
        losses.append(objective.sign * value)
    return tuple(losses)


def any_has_objectives(reports: Iterable[Report], names: Sequence[str]) -> bool:
    """Tell whether some report holds every named metric, whether finite or not."""
    return any(all(name in report.metrics for name in names) for report in reports)


def has_finite_values(metrics: Mapping[str, float], names: Iterable[str]) -> bool:
    """Tell whether every named metric is present and finite."""
    return all(math.isfinite(metrics.get(name, math.nan)) for name in names)


def diverged_metric(metrics: Mapping[str, float], names: Iterable[str]) -> str | None:
    """Return the first named metric that is NaN or infinite, which means that the trial has diverged.

    A metric that is absent has not diverged.
    """
    for name in names:
        if name in metrics and not math.isfinite(metrics[name]):
            return name
    return None
