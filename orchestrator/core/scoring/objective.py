"""Defines what a sweep optimizes, and reads those values from a report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from orchestrator.core.config import NOT_BOOLEAN, Section, Text, key
from orchestrator.core.records import Report
from orchestrator.core.values import flatten

Losses = tuple[float, ...]  # one for each objective, with its sign set so that lower is better
ScoredBy = Literal["min", "max", "last", ""]


class Bounds(Section):
    """The range in which a constraint's metric must lie."""

    min: Annotated[float, NOT_BOOLEAN] | None = key(None, "The least value that is allowed.")
    max: Annotated[float, NOT_BOOLEAN] | None = key(None, "The greatest value that is allowed.")

    @model_validator(mode="after")
    def _require_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("must have a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("has a min above its max, so no trial could meet it")
        return self

    def violation(self, value: float) -> float:
        """Return how far a value lies outside, as a share of the bound. It is 0 inside, and infinite for NaN."""
        if math.isnan(value):
            return math.inf
        if self.min is not None and value < self.min:
            return (self.min - value) / (abs(self.min) or 1)
        if self.max is not None and value > self.max:
            return (value - self.max) / (abs(self.max) or 1)
        return 0.0


class Objective(Section):
    """One metric to minimize or maximize, and the rule that turns its reports into a score."""

    # An evaluation of the trial's weights gives the metric, so its reports need not.
    is_evaluated: ClassVar[bool] = False

    minimize: Text | None = key(None, "The metric to make small. A list of objectives asks for a Pareto front.")
    maximize: Text | None = key(None, "The metric to make large.")
    at: Literal["best", "last"] = key(
        "best", "Which of a trial's reports gives its score. If not written, only those with weights count."
    )
    series: Text | None = key(None, "Which of a program's series of that name counts. By default the evident one.")
    smooth: PositiveInt = key(1, "Score and judge by the mean of the last this many reports.")
    target: float | None = key(None, "The sweep ends when a trial reaches this score.")
    constraints: dict[str, Bounds] = key({}, "Metrics mapped to `{min, max}`. A trial that breaks one cannot win.")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Objective":
        """Return the objective that `stored` gave these values for."""
        keys = {name: value for name, value in stored.items() if name != "evaluated"}
        return EvaluatedObjective(**keys) if stored.get("evaluated") else Objective(**keys)

    @field_validator("constraints", mode="before")
    @classmethod
    def _join_dotted_metrics(cls, written: object) -> object:
        """Put a metric's name together again where it has dots, at which the spec's keys were nested."""
        if not isinstance(written, dict):
            return written
        constraints: dict[str, Any] = {}
        for dotted_key, value in flatten(written).items():
            metric, _, bound = dotted_key.rpartition(".")
            if not metric:
                raise ValueError(f"must map each metric to its bounds, as in {{{dotted_key}: {{max: {value}}}}}")
            constraints.setdefault(metric, {})[bound] = value
        return constraints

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
        if not self.constraints:
            left_out.add("constraints")
        stored = self.model_dump(exclude=left_out)
        return stored | {"evaluated": True} if self.is_evaluated else stored


class EvaluatedObjective(Objective):
    """An objective whose metric comes from an entry of `evaluate`, once the trial has completed."""

    is_evaluated = True


def reported_objectives(objectives: Sequence[Objective]) -> list[Objective]:
    """Return the objectives that a trial must report while it trains."""
    return [objective for objective in objectives if not objective.is_evaluated]


def reported_metrics(objectives: Sequence[Objective]) -> tuple[str, ...]:
    """Return the names of the objectives' metrics that a trial must report while it trains."""
    return tuple(objective.metric for objective in objectives if not objective.is_evaluated)


def constraints_of(objectives: Sequence[Objective]) -> list[tuple[str, Bounds]]:
    """Return each constraint's metric with its bounds."""
    return [constraint for objective in objectives for constraint in objective.constraints.items()]


def is_decided_at_end(objectives: Sequence[Objective]) -> bool:
    """Tell whether a good value in a report may count for nothing, because of a constraint or an evaluation."""
    return any(objective.constraints or objective.is_evaluated for objective in objectives)


def deciding_metrics(objectives: Sequence[Objective]) -> list[str]:
    """Return the metrics of all objectives and constraints."""
    return [*(objective.metric for objective in objectives), *(metric for metric, _ in constraints_of(objectives))]


def scoring_rules(objectives: Sequence[Objective]) -> list[dict[str, object]]:
    """Return all that decides how the objectives score a trial, which leaves out their targets."""
    rules = []
    for objective in objectives:
        rule = objective.model_dump(exclude={"target"}, exclude_defaults=True)
        rules.append(rule | {"evaluated": True} if objective.is_evaluated else rule)
    return rules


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
    """Return the report's loss for each objective, or None if any is missing or not finite.

    An objective that an evaluation gives is 0 in every report, so that it takes no part in choosing among them.
    """
    losses = []
    for objective in objectives:
        value = 0.0 if objective.is_evaluated else report.metrics.get(objective.metric, math.nan)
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
