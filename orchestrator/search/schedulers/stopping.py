"""The two rules that stop a trial for good."""

import bisect
import math
import statistics
from collections.abc import Iterator
from typing import Any

from orchestrator.search.schedulers.base import SLACK, Entry, Scheduler, Verdict

MEDIAN_NEEDS = 3
MEDIAN_LOOKS_BACK = 200


class SuccessiveHalving(Scheduler):
    """ASHA: at each rung a trial goes on if it is among the best 1/reduction of those that have come so far."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scores: dict[float, list[float]] = {}
        self._counted: dict[tuple[float, str], float] = {}

    def _rungs(self, entry: Entry) -> Iterator[float]:
        rung = self.options.grace or self.first
        while rung and entry.reached >= rung * SLACK:
            yield rung
            rung *= self.options.reduction

    def observe(self, entry: Entry) -> None:
        super().observe(entry)
        for rung in self._rungs(entry):
            score, before = entry.at(rung), self._counted.get((rung, entry.record.id))
            if score is not None and score != before:
                scores = self._scores.setdefault(rung, [])
                if before is not None:
                    scores.remove(before)
                bisect.insort(scores, score)
                self._counted[rung, entry.record.id] = score

    def judge(self, entry: Entry) -> Verdict:
        before = entry.progress[-2] if len(entry.progress) > 1 else 0
        crossed = [rung for rung in self._rungs(entry) if before < rung * SLACK]
        if not crossed or self.finishing(entry):
            return Verdict.CONTINUE
        scores = self._scores[crossed[-1]]
        bar = scores[math.ceil(len(scores) / self.options.reduction) - 1]
        return Verdict.CONTINUE if entry.scores[-1] <= bar else Verdict.STOP


class MedianStopping(Scheduler):
    """A trial stops when it is worse than the median of the others at the same progress."""

    def judge(self, entry: Entry) -> Verdict:
        if entry.reached <= 0 or entry.reached < (self.options.grace or 0) * SLACK or self.finishing(entry):
            return Verdict.CONTINUE
        others = [other.at(entry.reached) for other in self.entries[-MEDIAN_LOOKS_BACK:] if other is not entry]
        scores = [score for score in others if score is not None]
        behind = len(scores) >= MEDIAN_NEEDS and entry.scores[-1] > statistics.median(scores)
        return Verdict.STOP if behind else Verdict.CONTINUE
