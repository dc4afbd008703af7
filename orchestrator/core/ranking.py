"""Scores and order. Inside, a `loss` is a score with its sign set so that lower is better."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from orchestrator.core.config import Section, Text, key
from orchestrator.core.history import TrialRecord
from orchestrator.core.records import Report

Losses = tuple[float, ...]
STATE_TIERS = {"failed": 1, "diverged": 3}
UNSCORED = 2


class Objective(Section):
    minimize: Text | None = key(None, "The metric to make small. A list of objectives asks for a Pareto front.")
    maximize: Text | None = key(None, "The metric to make large.")
    at: Literal["best", "last"] = key("best", "Which of a trial's reports gives its score.")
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


def losses(report: Report, objectives: Sequence[Objective]) -> Losses | None:
    """None unless the report has a finite value for every objective."""
    values = tuple(objective.sign * report.metrics.get(objective.metric, math.nan) for objective in objectives)
    return values if all(map(math.isfinite, values)) else None


def scoring_report(reports: Iterable[Report], objectives: Sequence[Objective]) -> Report | None:
    """The first objective chooses it. Of equal values the earliest wins."""
    scored = [(values, report) for report in reports if (values := losses(report, objectives))]
    if not scored:
        return None
    return scored[-1][1] if objectives[0].at == "last" else min(scored, key=lambda item: item[0])[1]


@dataclass(slots=True)
class ScoredTrial:
    trial: TrialRecord
    report: Report | None
    losses: Losses | None

    @property
    def tier(self) -> int:
        tier = STATE_TIERS.get(self.trial.state, 0)
        return tier if self.losses else max(tier, UNSCORED)

    @property
    def key(self) -> tuple[int, Losses]:
        return self.tier, self.losses or (math.inf,)


def standing(trial: TrialRecord, objectives: Sequence[Objective]) -> ScoredTrial:
    report = scoring_report((report for report in trial.reports if report.settled), objectives)
    return ScoredTrial(trial, report, losses(report, objectives) if report else None)


@dataclass(slots=True)
class Configuration:
    """One configuration over its seeds."""

    members: list[ScoredTrial]  # best first
    samples: list[Losses]
    whole: bool

    @property
    def mean(self) -> Losses | None:
        return tuple(map(statistics.fmean, zip(*self.samples, strict=True))) or None

    @property
    def key(self) -> tuple[int, Losses]:
        return (0 if self.whole else 1 + self.members[0].tier), self.mean or self.members[0].key[1]


def configuration(members: Iterable[ScoredTrial], seeds: int) -> Configuration:
    ordered = sorted(members, key=lambda item: item.key)
    samples = [item.losses for item in ordered if item.losses and item.tier == 0]
    finished = sum(item.tier == 0 and item.trial.state in ("completed", "cancelled") for item in ordered)
    return Configuration(ordered, samples, finished >= seeds)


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
        return next((item for item in self.order if item.losses), None)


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
        pareto = [scored[index] for index in sorted(front([item.mean or () for item in scored]))]
        first = set(map(id, pareto))
        groups.sort(key=lambda item: id(item) not in first)
    order = sorted((member for item in groups for member in item.members), key=lambda item: item.tier)
    return Ranking(order, groups if seeds else [], [item.members[0] for item in pareto])
