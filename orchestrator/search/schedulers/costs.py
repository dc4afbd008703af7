"""What `auto` takes a trial's progress to cost.

Under a budget that is measured time. Otherwise it is FLOPs where trials report them, and else steps, so that the
search can be repeated.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.core.recipe import FLOPS
from orchestrator.search.budget import Budget
from orchestrator.search.columns import Array, Trend
from orchestrator.search.gaussian_process import MODELLED
from orchestrator.search.run_times import pace
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.surrogate import Place


def rate_of(trial: Candidate, budget: Budget) -> float | None:
    """For one unit of its progress."""
    record = trial.record
    if not record.reports or record.progress <= 0:
        return None
    if budget:
        rate = budget.of_seconds(trial.spec, pace(record) or record.busy_seconds / record.progress)
    else:
        rate = record.reports[-1].metrics.get(FLOPS, math.nan) / record.progress
    return rate if 0 < rate < math.inf else None


class Costs:
    """In typical whole runs, as things stand at one decision."""

    def __init__(self, places: Mapping[Candidate, Place], end: float, budget: Budget) -> None:
        self._places, self._end = places, end
        self._rates = {trial: rate for trial in places if (rate := rate_of(trial, budget))}
        self.unit = statistics.fmean(self._rates.values()) * end if self._rates else None  # a run, in that measure
        self._usual = (self.unit or end) / end

    def between(self, trial: Candidate, start: float, stop: float) -> float:
        return self._rates.get(trial, self._usual) / self._usual * max(stop - start, 0) / self._end

    def _trend(self, amounts: Mapping[Candidate, float], usual: float, places: Sequence[Place]) -> Array:
        recent = list(amounts)[-MODELLED:]
        if not places or not recent or max(amounts.values()) < 1.2 * min(amounts.values()):
            return numpy.ones(len(places))
        trend = Trend(numpy.array([self._places[x].row for x in recent]), [amounts[x] / usual for x in recent])
        return trend(numpy.array([place.row for place in places]))

    def _lengths(self, places: Sequence[Place]) -> Array:
        """Your own code's may depend on its params."""
        ended = {x: x.reached for x in self._places if x.record.state == "completed" and x.reached > 0}
        return self._trend(ended, self._end, places)

    def of_new(self, places: Sequence[Place]) -> Array:
        return self._trend(self._rates, self._usual, places) * self._lengths(places)

    def to_finish(self, trials: Sequence[Candidate]) -> Array:
        ends = self._end * self._lengths([self._places[trial] for trial in trials])
        return numpy.array(
            [self.between(x, x.reached, max(end, 1.3 * x.reached)) for x, end in zip(trials, ends, strict=True)]
        )
