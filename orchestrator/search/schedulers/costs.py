"""Works out what `auto` takes a trial's progress to cost.

Under a budget the cost is measured time. Otherwise it is FLOPs where trials report them, and else steps, so that the
search can be repeated.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.core.metric_names import FLOPS, TOKENS
from orchestrator.search.budget.policy import Budget
from orchestrator.search.budget.run_times import pace
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.columns import Array
from orchestrator.search.models.gaussian_process import MAX_MODELLED_TRIALS
from orchestrator.search.models.power_law import PowerLaw
from orchestrator.search.run_length import RunLengths
from orchestrator.search.schedulers.trial_sample import Sample
from orchestrator.search.warm_start.surrogate import EncodedPoint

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


def _training_in_whole_run(trial: Candidate) -> float:
    """Return how much a whole run of the trial trains: in tokens where it reports them, and else by its length."""
    tokens = trial.record.reports[-1].metrics.get(TOKENS, 0)
    return tokens / trial.record.progress * trial.relative_length if 0 < tokens < math.inf else trial.relative_cost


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
        """`end` is the progress at which a typical run ends."""
        self._run_lengths = run_lengths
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

    def whole_run(self, trial: Candidate) -> float:
        """Return the cost of training the trial from nothing to the end."""
        return self._rates[trial] / self._typical_rate if trial in self._rates else trial.relative_cost

    def between(self, trial: Candidate, start: float, stop: float) -> float:
        """Return the cost of training the trial from one progress to another."""
        return self.whole_run(trial) * max(stop - start, 0) / self._end

    def to_finish(self, trials: Sequence[Candidate], new_points: Sequence[EncodedPoint] = ()) -> Array:
        """Return the cost of finishing each trial, followed by that of a whole run at each new point."""
        costs = [
            self.between(trial, trial.reached, max(self._end, (1 + MIN_SHARE_LEFT) * trial.reached)) for trial in trials
        ]
        if self._rates or not self._run_lengths:
            return numpy.append(costs, self._predict(self._rates, self._typical_rate, new_points))
        return numpy.append(costs, [self._run_lengths.relative_cost(new.cell, new.point) for new in new_points])

    def prices(self, trials: Sequence[Candidate], new_points: Sequence[EncodedPoint]) -> Array:
        """Return what the same amount of training costs for each trial and then for each new point, around one.

        A larger model has a higher price. A longer run has not: it is usually also the better one, and a search that
        shunned it would miss the best.
        """
        prices = {trial: rate / _training_in_whole_run(trial) for trial, rate in self._rates.items()}
        usual_price = statistics.fmean(prices.values()) if prices else 1.0
        measured = [prices.get(trial, usual_price) / usual_price for trial in trials]
        return numpy.append(measured, self._predict(prices, usual_price, new_points))

    def _predict(self, amounts: Mapping[Candidate, float], usual: float, points: Sequence[EncodedPoint]) -> Array:
        """Predict an amount at each point from the latest trials' amounts, as a multiple of the usual one.

        The result is all ones if no amounts are known, or if they hardly differ.
        """
        if not points or not amounts or max(amounts.values()) < MIN_SPREAD_TO_FIT * min(amounts.values()):
            return numpy.ones(len(points))
        latest = list(amounts)[-MAX_MODELLED_TRIALS:]
        rows = numpy.array([self._points[trial].row for trial in latest])
        fit = PowerLaw(rows, [amounts[trial] / usual for trial in latest])
        return fit.predict(numpy.array([encoded.row for encoded in points]))
