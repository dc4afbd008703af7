"""Forecasts which fraction of the budget a trial will take, from the trials that have run."""

import time
from collections.abc import Callable, Mapping, Sequence

from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.recipe import Recipe
from orchestrator.search.budget.run_times import RunTimes, pace
from orchestrator.search.budget.spending import Spending
from orchestrator.search.candidate import SLACK, Candidate
from orchestrator.spec.space import Cell
from orchestrator.spec.trials import TrialSpec

REFIT_GROWTH = 1.1  # the run times are fitted again once the number of observations has grown by this factor


class CostForecast:
    """The cost of a whole run, of the rest of one, and of one more report, each as a fraction of the budget."""

    def __init__(
        self,
        recipe: Recipe,
        spending: Spending,
        trials: Mapping[str, Candidate],
        shared_depth: Callable[[Candidate], int],
    ) -> None:
        """`shared_depth` gives the step up to which a trial could take its training over from another."""
        self._recipe = recipe
        self._spending = spending
        self._trials = trials
        self._shared_depth = shared_depth
        self._run_times = RunTimes((), recipe)
        self._observations = 0
        self._observations_at_fit = 0
        self._whole_run_seconds: dict[str, float | None] = {}  # by trial id, from the present fit
        # The completed trial that came furthest in each cell, and under None in the whole sweep.
        self._furthest: dict[Cell | None, Candidate] = {}
        self._scale: Sequence[float] = ()  # the steps in an epoch and the tokens in a step, as last measured

    def observe(self, trial: Candidate) -> None:
        """Learn from a trial that has run, and has now joined, left its slot or changed state."""
        self._scale = trial.record.scale or self._scale
        self.count_observation()
        if trial.record.state != "completed" or not trial.progress:
            return
        if not self._furthest:
            self._observations_at_fit = 0  # the first completed run is always worth a new fit
        for key in (None, trial.spec.cell):
            if key not in self._furthest or trial.reached > self._furthest[key].reached:
                self._furthest[key] = trial

    def count_observation(self) -> None:
        """Note that more is known about run times, which brings the next fit closer."""
        self._observations += 1

    def whole_run(self, trial: TrialSpec) -> float | None:
        """Return the cost of running the trial from nothing to its end, or None if that cannot be told yet."""
        if self._observations > REFIT_GROWTH * self._observations_at_fit:
            self._run_times = RunTimes((other.record for other in self._trials.values()), self._recipe)
            self._observations_at_fit = self._observations
            self._whole_run_seconds = {}
        if trial.id not in self._whole_run_seconds:
            self._whole_run_seconds[trial.id] = self._run_times.whole_run_seconds(trial)
        seconds = self._whole_run_seconds[trial.id]
        return None if seconds is None else self._spending.share_for_seconds(trial, seconds)

    def rest_of_run(self, trial: Candidate) -> float | None:
        """Return the cost of finishing the trial, or None if that cannot be told yet.

        The trial's own pace is used where it has one, and otherwise the forecast for a whole run.
        """
        record = trial.record
        is_running = record.state == "running"
        whole_run = self.whole_run(trial.spec)
        end: float | None  # the progress at which the run ends
        if self._recipe.knows_run_length:
            trajectory = trial.spec.trajectory(record.scale or self._scale)
            steps_per_progress = trajectory.length or 1
            end = trajectory.end / steps_per_progress
        else:
            steps_per_progress = 1
            furthest = self._furthest.get(trial.spec.cell, self._furthest.get(None))
            end = furthest.reached * trial.relative_length if furthest else None
            if end is not None and record.progress * SLACK > end:  # the trials that have completed ended early
                return None

        shared_steps = record.shared_steps if is_running else self._shared_depth(trial)
        progress = max(_progress_kept(record), shared_steps / steps_per_progress)
        # The progress is that of the last report, so the time since then has already paid for a part of the rest.
        spent_since_report = 0.0
        if is_running:
            spent_since_report = self._spending.share_for_seconds(trial.spec, time.time() - record.last_heard)

        seconds_per_progress = pace(record) if end else None
        if end and seconds_per_progress:
            seconds = seconds_per_progress * max(end - progress, 0)
            if not is_running:
                seconds += self._run_times.startup_seconds
            return max(self._spending.share_for_seconds(trial.spec, seconds) - spent_since_report, 0)
        if whole_run is None:
            return None
        fraction_left = 1 - progress / end if end else 1
        return max(whole_run * fraction_left - spent_since_report, 0)

    def one_report(self, trial: Candidate) -> float:
        """Return the cost of one more report, going by the gap between the trial's last two."""
        record = trial.record
        seconds_per_progress = pace(record)
        if not seconds_per_progress:
            seconds_per_progress = record.busy_seconds / record.progress if record.progress > 0 else 0
        gap = (trial.reached - trial.previously_reached) * trial.relative_length
        return self._spending.share_for_seconds(trial.spec, gap * seconds_per_progress)


def _progress_kept(record: TrialRecord) -> float:
    """Return the progress that the trial need not make again: all of it while it runs, and else its checkpoint's."""
    if record.state == "running":
        return record.progress
    checkpoint = record.resume_point
    if checkpoint and checkpoint.reports:
        return record.reports[checkpoint.reports - 1].progress
    return 0.0
