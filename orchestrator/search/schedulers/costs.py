"""What `auto` takes a trial's progress to cost.

Under a budget that is measured time. Otherwise it is FLOPs where trials report them, and else steps, so that the
search can be repeated.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.core.metric_names import FLOPS
from orchestrator.search.budget.budget import Budget
from orchestrator.search.budget.run_times import pace
from orchestrator.search.models.columns import Array, Trend
from orchestrator.search.models.gaussian_process import MODELLED
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.warm_start.surrogate import Place

PREMIUM = 0.02  # the expected improvement that is asked for each leader's run that a trial costs, past two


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

    def to_finish(self, trials: Sequence[Candidate], new: Sequence[Place] = ()) -> Array:
        """For each trial, and then for each place."""
        lengths = self._lengths([*(self._places[trial] for trial in trials), *new])
        done = numpy.array([trial.reached / self._end for trial in trials] + [0] * len(new))
        return self._relative(trials, new) * numpy.maximum(lengths - done, 0.3 * done)

    def _relative(self, trials: Sequence[Candidate], new: Sequence[Place]) -> Array:
        own = [self.between(trial, 0, self._end) for trial in trials]
        return numpy.append(own, self._trend(self._rates, self._usual, new))

    def worth(
        self, gains: Array, trials: Sequence[Candidate], new: Sequence[Place], leaders: Sequence[Candidate]
    ) -> Array:
        """The gain for each run of compute. One that is far costlier than a leader pays a premium besides."""
        excess = numpy.maximum(self._relative(trials, new) / self._relative(leaders, []).min() - 2, 0)
        return (gains - PREMIUM * excess) / self.to_finish(trials, new)
