"""Works out what `auto` takes a trial's progress to cost.

Under a budget that is measured time. Otherwise it is FLOPs where trials report them, and else steps, so that the
search can be repeated.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.core.metric_names import FLOPS
from orchestrator.search.budget.policy import Budget
from orchestrator.search.budget.run_times import pace
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.columns import Array
from orchestrator.search.models.gaussian_process import MAX_MODELLED_TRIALS
from orchestrator.search.models.power_law import PowerLaw
from orchestrator.search.models.run_length import RunLengths
from orchestrator.search.schedulers.trial_sample import Sample
from orchestrator.search.warm_start.surrogate import EncodedPoint

FREE_COST_RATIO = 2  # a trial may cost so many times as much as a leader before it pays a premium
PREMIUM = 0.02  # is taken off a trial's expected improvement, for each further multiple of the leader's cost
MIN_SPREAD_TO_FIT = 1.2  # amounts that differ by less than this factor count as equal
MIN_SHARE_LEFT = 0.3  # a trial is taken to have at least this fraction of what it has done still ahead


def _cost_per_progress(trial: Candidate, budget: Budget) -> float | None:
    """Return the fraction of the budget, or else the FLOPs, that a unit of the trial's progress takes, if known."""
    record = trial.record
    if not record.reports or record.progress <= 0:
        return None
    if budget:
        seconds = pace(record) or record.busy_seconds / record.progress
        rate = budget.share_for_seconds(trial.spec, seconds)
    else:
        rate = record.reports[-1].metrics.get(FLOPS, math.nan) / record.progress
    return rate * trial.relative_length if 0 < rate < math.inf else None


class Costs:
    """The costs of trials as they stand at one decision. The methods give them in typical whole runs.

    Attributes:
        typical_run: The mean cost of a whole run, as a fraction of the budget or in FLOPs. None if no trial tells it.
    """

    def __init__(
        self,
        sample: Sample,
        points: Mapping[Candidate, EncodedPoint],
        end: float,
        budget: Budget,
        run_lengths: RunLengths | None,
    ) -> None:
        self._run_lengths = run_lengths
        self._sample = sample
        self._points = points
        self._end = end
        self._rates: dict[Candidate, float] = {}
        for trial in sample.trials:
            rate = _cost_per_progress(trial, budget)
            if rate:
                self._rates[trial] = rate
        weights = [sample.weights.get(trial, 1) for trial in self._rates]
        self.typical_run = statistics.fmean(self._rates.values(), weights) * end if self._rates else None
        self._typical_rate = (self.typical_run or end) / end

    def between(self, trial: Candidate, start: float, stop: float) -> float:
        """Return the cost of training the trial from one progress to another."""
        if trial in self._rates:
            relative_rate = self._rates[trial] / self._typical_rate
        else:
            relative_rate = self._cost_by_law(self._points[trial])
        return relative_rate * max(stop - start, 0) / self._end

    def _cost_by_law(self, encoded: EncodedPoint) -> float:
        """Return the cost of a whole run at a point, going only by how the params set a run's length."""
        return self._run_lengths.relative_cost(encoded.cell, encoded.point) if self._run_lengths else 1.0

    def of_left_out(self, progress: float) -> float:
        """Return the cost of so much training by the trials that the sample leaves out, going by those like them."""
        representatives = self._sample.weights
        their_progress = sum(trial.reached for trial in representatives)
        if not their_progress:
            return progress / self._end
        their_cost = sum(self.between(trial, 0, trial.reached) for trial in representatives)
        return progress * their_cost / their_progress

    def whole_run(self, trial: Candidate) -> float:
        """Return the cost of training the trial from nothing to the end."""
        return self.between(trial, 0, self._end)

    def to_finish(self, trials: Sequence[Candidate], new_points: Sequence[EncodedPoint] = ()) -> Array:
        """Return the cost of finishing each trial, followed by that of a whole run at each new point."""
        lengths = self._ends([*(self._points[trial] for trial in trials), *new_points])
        done = numpy.array([trial.reached / self._end for trial in trials] + [0] * len(new_points))
        return self._whole_runs(trials, new_points) * numpy.maximum(lengths - done, MIN_SHARE_LEFT * done)

    def gain_per_cost(
        self,
        gains: Array,
        trials: Sequence[Candidate],
        new_points: Sequence[EncodedPoint],
        leaders: Sequence[Candidate],
    ) -> Array:
        """Return the gain of each trial, and then of each new point, divided by what it costs to finish.

        `gains` has the expected improvements in that same order. If a whole run costs more than FREE_COST_RATIO times
        that of the cheapest of the `leaders`, its gain is reduced first, and may become negative.
        """
        cost_ratios = self._whole_runs(trials, new_points) / self._whole_runs(leaders, []).min()
        premiums = PREMIUM * numpy.maximum(cost_ratios - FREE_COST_RATIO, 0)
        return (gains - premiums) / self.to_finish(trials, new_points)

    def _whole_runs(self, trials: Sequence[Candidate], new_points: Sequence[EncodedPoint]) -> Array:
        """Return the measured cost of a whole run of each trial, followed by the predicted one at each new point."""
        measured = [self.whole_run(trial) for trial in trials]
        if not self._rates:
            return numpy.append(measured, [self._cost_by_law(encoded) for encoded in new_points])
        return numpy.append(measured, self._predict_ratio(self._rates, self._typical_rate, new_points))

    def _ends(self, points: Sequence[EncodedPoint]) -> Array:
        """Predict the progress at which a run ends at each point, as a multiple of `end`.

        The prediction comes from the completed trials, since a user's run may stop early by a rule of its own.
        """
        completed = [trial for trial in self._sample.trials if trial.record.state == "completed"]
        lengths = {trial: trial.reached for trial in completed if trial.reached > 0}
        return self._predict_ratio(lengths, self._end, points)

    def _predict_ratio(self, amounts: Mapping[Candidate, float], usual: float, points: Sequence[EncodedPoint]) -> Array:
        """Predict an amount at each point from the latest trials' amounts, as a multiple of the usual one.

        The result is all ones if no amounts are known, or if they hardly differ.
        """
        if not points or not amounts or max(amounts.values()) < MIN_SPREAD_TO_FIT * min(amounts.values()):
            return numpy.ones(len(points))
        latest = list(amounts)[-MAX_MODELLED_TRIALS:]
        rows = numpy.array([self._points[trial].row for trial in latest])
        fit = PowerLaw(rows, [amounts[trial] / usual for trial in latest])
        return fit.predict(numpy.array([encoded.row for encoded in points]))
