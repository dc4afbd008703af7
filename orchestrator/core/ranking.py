"""Scores and order. Inside, a `loss` is a score with its sign set so that lower is better."""

import math
import statistics
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from pydantic import PositiveInt, model_validator

from orchestrator.core.config import Section, Text, key
from orchestrator.core.history import TrialRecord
from orchestrator.core.records import Report

Losses = tuple[float, ...]
Scored = tuple[Losses, Report]
STATE_TIERS = {"failed": 1, "diverged": 3}
UNSCORED = 2
WHOLE = math.inf  # as a reach: the score is that of a whole run
LONG_CURVE = 200
BUDGET = sys.float_info.max  # and of one that used its budget, however many steps that gave


class Ranked(NamedTuple):
    """A point of a curve. The least gives the score."""

    short: bool  # its window is not whole
    order: tuple[float, ...]
    place: int
    losses: Losses
    report: Report


class Objective(Section):
    minimize: Text | None = key(None, "The metric to make small. A list of objectives asks for a Pareto front.")
    maximize: Text | None = key(None, "The metric to make large.")
    at: Literal["best", "last"] = key("best", "Which of a trial's reports gives its score.")
    smooth: PositiveInt = key(1, "Score and judge by the mean of the last this many reports.")
    target: float | None = key(None, "The sweep ends when a trial reaches this score.")

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if bool(self.minimize) == bool(self.maximize):
            raise ValueError("must be {minimize: METRIC} or {maximize: METRIC}, or a list of those")
        return self

    @property
    def metric(self) -> str:
        return self.minimize or self.maximize or ""

    @property
    def sign(self) -> int:
        """Multiplied by this, a lower value is always better."""
        return 1 if self.minimize else -1

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude=set() if self.smooth > 1 else {"smooth"})


def scored_by(objectives: Sequence[Objective]) -> str:
    """Which value of a curve is its score. Empty where it is not as simple as that."""
    first = objectives[0]
    if len(objectives) > 1 or first.smooth > 1:
        return ""
    return "last" if first.at == "last" else "min" if first.minimize else "max"


def losses(report: Report, objectives: Sequence[Objective]) -> Losses | None:
    """None unless the report has a finite value for every objective."""
    values = tuple(objective.sign * report.metrics.get(objective.metric, math.nan) for objective in objectives)
    return values if all(map(math.isfinite, values)) else None


def window_mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if max(map(abs, values)) < 1e300 else sum(x / len(values) for x in values)


def curve(reports: Iterable[Report], objectives: Sequence[Objective]) -> list[Scored]:
    """The reports that have every objective, each with the means over the windows that end there."""
    found = [(values, report) for report in reports if (values := losses(report, objectives))]
    if all(objective.smooth == 1 for objective in objectives):
        return found
    columns = [([values[at] for values, _ in found], x.smooth) for at, x in enumerate(objectives)]
    return [
        (tuple(window_mean(column[max(end - size, 0) : end]) for column, size in columns), report)
        for end, (_, report) in enumerate(found, start=1)
    ]


def _short_windows(objectives: Sequence[Objective]) -> int:
    return max(objective.smooth for objective in objectives) - 1


def scoring(points: list[Scored], objectives: Sequence[Objective]) -> Scored | None:
    """The point of a curve that gives the score. The first objective chooses, and of equal values the earliest wins."""
    if not (eligible := points[_short_windows(objectives) :] or points):
        return None
    return eligible[-1] if objectives[0].at == "last" else min(eligible, key=lambda item: item[0])


class Scorer:
    """The same for a trial that goes on reporting, so that one more report costs the same however many came before."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self.objectives, self._short = objectives, _short_windows(objectives)
        self.points = 0  # reports that have every objective
        self.latest: Report | None = None  # of those
        self.best: Ranked | None = None
        self.with_weights: dict[str, Ranked] = {}  # by the checkpoint's name
        self._window = deque[Losses](maxlen=self._short)
        self._read, self._best_settled, self._unsettled = 0, list[Ranked](), list[Ranked]()

    @classmethod
    def of(cls, trial: TrialRecord, objectives: Sequence[Objective]) -> "Scorer":
        """Only a long curve's is kept, since most sweeps have many short ones."""
        if len(trial.reports) < LONG_CURVE:
            scorer = cls(objectives)
        else:
            key = trial.starts, trial.retractions, *((x.metric, x.sign, x.at, x.smooth) for x in objectives)
            if trial.memo.get("scorer", [None])[0] != key:
                trial.memo["scorer"] = key, cls(objectives)
            scorer = trial.memo["scorer"][1]
        for report in trial.reports[scorer._read :]:
            scorer._add(report)
        return scorer

    def rank(self, report: Report) -> Ranked | None:
        """Of a report that would come next."""
        if not (values := losses(report, self.objectives)):
            return None
        if self._short:
            columns = zip(zip(*self._window, values, strict=True), self.objectives, strict=True)
            values = tuple(window_mean(column[-objective.smooth :]) for column, objective in columns)
        order = (-self.points,) if self.objectives[0].at == "last" else values
        return Ranked(self.points < self._short, order, self.points, values, report)

    def _add(self, report: Report) -> None:
        self._read += 1
        if ranked := self.rank(report):
            self._window.append(losses(report, self.objectives) or () if self._short else ())
            self.points, self.latest, self.best = self.points + 1, report, min(self.best or ranked, ranked)
            if report.settled:
                self._best_settled = [min([ranked, *self._best_settled])]
            else:
                self._unsettled.append(ranked)
            if report.weights:
                self.with_weights[report.weights] = ranked

    def best_settled(self) -> Ranked | None:
        found = sorted([*self._best_settled, *(x for x in self._unsettled if x.report.settled)])
        self._best_settled, self._unsettled = found[:1], [x for x in self._unsettled if not x.report.settled]
        return found[0] if found else None


def used_its_budget(trial: TrialRecord) -> bool:
    """It ran out of time, or its own code cancelled it. `sweep stop` gives no reason."""
    return trial.state == "cancelled" and trial.error is not None


@dataclass(slots=True)
class ScoredTrial:
    trial: TrialRecord
    report: Report | None
    losses: Losses | None
    reach: float = WHOLE  # else how far it came, where its score cannot stand against a whole run's

    @property
    def tier(self) -> int:
        tier = STATE_TIERS.get(self.trial.state, 0)
        return tier if self.losses else max(tier, UNSCORED)

    @property
    def changed(self) -> bool:
        """Whether its score came from other values than its params, which are only its first."""
        return bool(self.report and any(change["step"] < self.report.step for change in self.trial.changes))

    def scores(self, objectives: Sequence[Objective]) -> dict[str, float]:
        return {x.metric: x.sign * loss + 0.0 for x, loss in zip(objectives, self.losses or (), strict=False)}

    @property
    def key(self) -> tuple[int, float, Losses]:
        return self.tier, -self.reach, self.losses or (math.inf,)


def standing(trial: TrialRecord, objectives: Sequence[Objective]) -> ScoredTrial:
    """A best value, once reached, holds however the run would have gone on. A last one or a short window does not."""
    scorer = Scorer.of(trial, objectives)
    if not (found := scorer.best_settled()) or not (scorer.best and scorer.latest):
        return ScoredTrial(trial, None, None)
    holds = objectives[0].at == "best" and not scorer.best.short
    if holds or trial.state == "completed" or trial.state in STATE_TIERS:
        return ScoredTrial(trial, found.report, found.losses)
    return ScoredTrial(trial, found.report, found.losses, BUDGET if used_its_budget(trial) else scorer.latest.progress)


@dataclass(slots=True)
class Configuration:
    """One configuration over its seeds."""

    members: list[ScoredTrial]  # best first
    samples: list[Losses]
    whole: bool
    reach: float  # the least among the samples

    @property
    def mean(self) -> Losses | None:
        return tuple(map(statistics.fmean, zip(*self.samples, strict=True))) or None

    @property
    def key(self) -> tuple[int, float, Losses]:
        tier, _, own = self.members[0].key
        return (0 if self.whole else 1 + tier), -self.reach, self.mean or own


def configuration(members: Iterable[ScoredTrial], seeds: int) -> Configuration:
    ordered = sorted(members, key=lambda item: item.key)
    counted = [item for item in ordered if item.tier == 0 and item.reach >= min(ordered[0].reach, BUDGET)]
    finished = sum(item.trial.state in ("completed", "cancelled") and item.reach >= BUDGET for item in counted)
    reach = counted[-1].reach if counted else ordered[0].reach
    return Configuration(ordered, [item.losses for item in counted if item.losses], finished >= seeds, reach)


def front(points: Sequence[Losses]) -> set[int]:
    """The indices of the points that no other beats on every objective."""
    kept: list[int] = []
    for index in sorted(range(len(points)), key=points.__getitem__):
        point = points[index]
        if not any(points[x] != point and all(a <= b for a, b in zip(points[x], point, strict=True)) for x in kept):
            kept.append(index)
    return set(kept)


@dataclass
class Ranking:
    order: list[ScoredTrial]
    groups: list[Configuration]
    pareto: list[ScoredTrial]

    @property
    def best(self) -> ScoredTrial | None:
        """A trial that failed or diverged never wins."""
        return self.order[0] if self.order and self.order[0].tier == 0 else None


def rank(trials: Iterable[TrialRecord], objectives: Sequence[Objective], seeds: int = 0) -> Ranking:
    by_group: dict[str, list[ScoredTrial]] = {}
    for trial in trials:
        by_group.setdefault(trial.group if seeds else trial.id, []).append(standing(trial, objectives))
    groups = [configuration(members, seeds) for members in by_group.values()]
    groups.sort(key=lambda item: (item.key if seeds else item.members[0].key, item.members[0].trial.id))
    pareto = []
    if len(objectives) > 1:
        scored = [item for item in groups if item.samples]
        scored = [item for item in scored if item.whole] or scored
        scored = [item for item in scored if item.reach == WHOLE] or scored
        pareto = [scored[index] for index in sorted(front([item.mean or () for item in scored]))]
        first = set(map(id, pareto))
        groups.sort(key=lambda item: id(item) not in first)
    order = sorted((member for item in groups for member in item.members), key=lambda item: item.tier)
    return Ranking(order, groups if seeds else [], [item.members[0] for item in pareto])
