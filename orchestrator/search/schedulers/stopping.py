"""Implements `asha` and `median`, the two schedulers that stop a trial for good."""

import bisect
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.core.messages import Action
from orchestrator.core.records import Report
from orchestrator.search.candidate import SLACK, Candidate, Phase
from orchestrator.search.schedulers.base import Scheduler, SearchProgress
from orchestrator.spec import methods
from orchestrator.spec.space import Cell

LAST_RUNG = 2 / 3  # of a run. A later stop would save too little, and lose a final score
MEDIAN_MIN_RIVALS = 3
MEDIAN_MAX_RIVALS = 200  # only so many of the latest trials are compared with
MEDIAN_ONE_SURVIVOR_IN = 4  # survivors raise the median, so fewer than half of the trials go all the way


class _RungEntry(NamedTuple):
    """What a trial is counted with at one rung."""

    loss: float
    phase: Phase


class SuccessiveHalving(Scheduler):
    """ASHA: at each rung, a trial goes on if it is among the best 1/reduction of those that have come so far."""

    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        super().__init__(options, seed, end, size, cells)
        self._sorted_losses: dict[tuple[float, Phase], list[float]] = {}  # by rung and phase
        self._entries: dict[tuple[float, str], _RungEntry] = {}  # by rung and trial id

    @classmethod
    def expected_runs(cls, options: methods.Scheduler, search: SearchProgress) -> float:
        of_all_trials = _expected_progress(options, search, search.size)
        of_started_trials = _expected_progress(options, search, search.started)
        return max(of_all_trials - of_started_trials, 0) / search.end

    def _rungs_reached(self, trial: Candidate) -> Iterator[float]:
        """Yield the progress of each rung that the trial has reached, from the lowest up."""
        rung = self.options.grace or self.first_report
        while rung and trial.reached >= rung * SLACK:
            yield rung
            rung *= self.options.reduction

    def observe(self, trial: Candidate) -> None:
        super().observe(trial)
        for rung in self._rungs_reached(trial):
            loss = trial.loss_at(rung)
            if loss is not None:
                self._enter(rung, trial.record.id, _RungEntry(loss=loss, phase=trial.phase_at(rung)))

    def _enter(self, rung: float, trial_id: str, entry: _RungEntry) -> None:
        """Count a trial's loss at a rung, in place of any that an earlier attempt had there."""
        previous = self._entries.get((rung, trial_id))
        if entry == previous:
            return
        if previous is not None:
            self._sorted_losses[rung, previous.phase].remove(previous.loss)
        bisect.insort(self._sorted_losses.setdefault((rung, entry.phase), []), entry.loss)
        self._entries[rung, trial_id] = entry

    def reconsider(self) -> None:
        self._sorted_losses = {}
        self._entries = {}
        super().reconsider()

    def judge(self, trial: Candidate, report: Report) -> Action:
        highest_rung = _highest_rung(self.options, self.end) if self.end else math.inf
        just_crossed = [
            rung for rung in self._rungs_reached(trial) if trial.previously_reached < rung * SLACK <= highest_rung
        ]
        if not just_crossed or self.is_at_end(trial) or _is_in_grace_period(report, self.options):
            return Action.CONTINUE
        rung = just_crossed[-1]
        losses = self._sorted_losses[rung, trial.phase_at(rung)]
        survivors = math.ceil(len(losses) / self.options.reduction)
        return Action.CONTINUE if trial.running_losses[-1] <= losses[survivors - 1] else Action.STOP


def _is_in_grace_period(report: Report, options: methods.Scheduler) -> bool:
    """Tell whether a report is too early to be judged. `grace` counts its own steps, however long its run is."""
    return report.progress <= 0 or report.progress < (options.grace or 0) * SLACK


def _highest_rung(options: methods.Scheduler, end: float) -> float:
    """Return the progress beyond which ASHA stops no trial."""
    return max(end * LAST_RUNG, options.grace or 0)


def _expected_progress(options: methods.Scheduler, search: SearchProgress, trial_count: float) -> float:
    """Return the progress that so many trials are expected to make together under ASHA."""
    highest_rung = min(_highest_rung(options, search.end), search.end)
    total = 0.0
    arrivals = trial_count
    previous_rung = 0.0
    rung = options.grace or search.first_report
    while arrivals and rung * SLACK <= highest_rung:
        total += arrivals * (rung - previous_rung)
        arrivals = _expected_survivors(arrivals, options.reduction)
        previous_rung = rung
        rung *= options.reduction
    return total + arrivals * (search.end - previous_rung)


def _expected_survivors(arrivals: float, reduction: float) -> float:
    """Return how many of the trials that arrive at a rung are expected to go on.

    Each arrival is taken to be equally likely to have any rank among those that have come so far, so the n-th goes on
    with the chance ceil(n / reduction) / n. If `arrivals` is not whole, the last one counts by its fraction.
    """
    return sum(
        math.ceil(count / reduction) / count * min(arrivals - count + 1, 1)
        for count in range(1, math.ceil(arrivals) + 1)
    )


class MedianStopping(Scheduler):
    """Stops a trial when it is worse than the median of the others at the same progress."""

    @classmethod
    def expected_runs(cls, options: methods.Scheduler, search: SearchProgress) -> float:
        unjudged_trials = max(min(MEDIAN_MIN_RIVALS, search.size) - search.started, 0)
        judged_trials = max(search.size - search.started - unjudged_trials, 0)
        fraction_before_judging = min((options.grace or search.first_report) / search.end, 1)
        fraction_of_judged_run = fraction_before_judging + (1 - fraction_before_judging) / MEDIAN_ONE_SURVIVOR_IN
        return unjudged_trials + judged_trials * fraction_of_judged_run

    def judge(self, trial: Candidate, report: Report) -> Action:
        if _is_in_grace_period(report, self.options) or self.is_at_end(trial):
            return Action.CONTINUE
        rival_losses = self._rival_losses(trial)
        if len(rival_losses) >= MEDIAN_MIN_RIVALS and trial.running_losses[-1] > statistics.median(rival_losses):
            return Action.STOP
        return Action.CONTINUE

    def _rival_losses(self, trial: Candidate) -> list[float]:
        """Return the losses that the latest other trials had at this trial's progress, if they were in its phase."""
        progress = trial.reached
        phase = trial.phase_at(progress)
        losses = []
        for rival in self.trials[-MEDIAN_MAX_RIVALS:]:
            loss = rival.loss_at(progress)
            if rival is not trial and loss is not None and rival.phase_at(progress) == phase:
                losses.append(loss)
        return losses
