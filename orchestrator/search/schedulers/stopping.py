"""The two rules that stop a trial for good."""

import bisect
import math
import statistics
from collections.abc import Iterator
from typing import Any

from orchestrator.core.messages import Action
from orchestrator.core.records import Report
from orchestrator.search.schedulers.base import LAST_RUNG, SLACK, Candidate, Phase, Scheduler
from orchestrator.spec import methods

MEDIAN_NEEDS = 3
MEDIAN_LOOKS_BACK = 200


class SuccessiveHalving(Scheduler):
    """ASHA: at each rung a trial goes on if it is among the best 1/reduction of those that have come so far."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scores: dict[tuple[float, Phase], list[float]] = {}
        self._counted: dict[tuple[float, str], tuple[float, Phase]] = {}

    @classmethod
    def expected_runs(
        cls, options: methods.Scheduler, size: float, first: float, end: float, started: float, spent: float
    ) -> float:
        def progress(arrivals: float) -> float:
            total, before, rung = 0.0, 0.0, options.grace or first
            while rung * SLACK <= min(max(end * LAST_RUNG, options.grace or 0), end) and arrivals:
                total, before, rung = total + arrivals * (rung - before), rung, rung * options.reduction
                places = range(1, math.ceil(arrivals) + 1)  # each arrival takes any place among those so far
                arrivals = sum(math.ceil(n / options.reduction) / n * min(arrivals - n + 1, 1) for n in places)
            return total + arrivals * (end - before)

        return max(progress(size) - progress(started), 0) / end

    def _rungs(self, trial: Candidate) -> Iterator[float]:
        rung = self.options.grace or self.first
        while rung and trial.reached >= rung * SLACK:
            yield rung
            rung *= self.options.reduction

    def observe(self, trial: Candidate) -> None:
        super().observe(trial)
        for rung in self._rungs(trial):
            score, before = trial.at(rung), self._counted.get((rung, trial.record.id))
            if score is not None and (score, phase := trial.phase(rung)) != before:
                if before is not None:
                    self._scores[rung, before[1]].remove(before[0])
                bisect.insort(self._scores.setdefault((rung, phase), []), score)
                self._counted[rung, trial.record.id] = score, phase

    def reconsider(self) -> None:
        self._scores, self._counted = {}, {}
        super().reconsider()

    def judge(self, trial: Candidate, report: Report) -> Action:
        before = trial.progress[-2] if len(trial.progress) > 1 else 0
        limit = max(self.end * LAST_RUNG, self.options.grace or 0) if self.end else math.inf
        crossed = [rung for rung in self._rungs(trial) if before < rung * SLACK <= limit]
        if not crossed or self.finishing(trial):
            return Action.CONTINUE
        scores = self._scores[crossed[-1], trial.phase(crossed[-1])]
        bar = scores[math.ceil(len(scores) / self.options.reduction) - 1]
        return Action.CONTINUE if trial.scores[-1] <= bar else Action.STOP


class MedianStopping(Scheduler):
    """A trial stops when it is worse than the median of the others at the same progress."""

    @classmethod
    def expected_runs(
        cls, options: methods.Scheduler, size: float, first: float, end: float, started: float, spent: float
    ) -> float:
        """Survivors raise the median, so fewer than half go all the way."""
        unjudged = max(min(MEDIAN_NEEDS, size) - started, 0)
        early = min((options.grace or first) / end, 1)
        return unjudged + max(size - started - unjudged, 0) * (early + (1 - early) / 4)

    def judge(self, trial: Candidate, report: Report) -> Action:
        if trial.reached <= 0 or trial.reached < (self.options.grace or 0) * SLACK or self.finishing(trial):
            return Action.CONTINUE
        others, phase = [x for x in self.trials[-MEDIAN_LOOKS_BACK:] if x is not trial], trial.phase(trial.reached)
        scores = [
            score for x in others if (score := x.at(trial.reached)) is not None and x.phase(trial.reached) == phase
        ]
        behind = len(scores) >= MEDIAN_NEEDS and trial.scores[-1] > statistics.median(scores)
        return Action.STOP if behind else Action.CONTINUE
