"""Estimates the time, the device hours and the cost of what a spec has still to run."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.formatting import format_count, format_duration, format_usage, printable
from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.core.values import flatten
from orchestrator.planning.remaining_work import RemainingWork, Work
from orchestrator.planning.timings import THIS_SWEEP, CannotEstimate, Timings
from orchestrator.search import schedulers
from orchestrator.search.budget.limits import limits_of, spent_so_far, usage_of
from orchestrator.search.budget.run_times import RunTimes
from orchestrator.search.schedulers.base import SearchProgress
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec import writing
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

PROBE_ADVICE = "`sweep plan --probe 2m` runs the sweep for that long and keeps the work."
MAX_PARAMS_IN_CAVEAT = 3


@dataclass
class Estimate:
    """What the rest of a sweep is expected to take."""

    seconds: float  # of wall time
    usage: Usage
    priced: bool  # whether the spec gives a price, without which the cost is unknown
    slots: int = 1  # the number of trials at a time
    basis: str = ""  # a phrase that says which trials it rests on
    capped_by: str = ""  # the key of the limit that ends the sweep early
    is_upper_bound: bool = False  # a search may stop by itself before that

    def to_json(self) -> dict[str, float | None]:
        """Return the numbers, as a plan's JSON has them."""
        cost = round(self.usage.cost, 9) if self.priced else None
        return {"seconds": round(self.seconds, 3), "device_hours": round(self.usage.device_hours, 9), "cost": cost}

    def text(self) -> str:
        """Return the estimate as a line for people."""
        if self.capped_by and not self.usage.device_hours:
            return f"Nothing more runs until {self.capped_by} is raised"
        usage = format_usage(self.usage.device_hours, self.usage.cost if self.priced else None)
        bound = "at most " if self.is_upper_bound else ""
        text = (
            f"Estimate: {bound}{format_duration(self.seconds)} more "
            f"with {format_count(self.slots, 'trial')} at a time, for {usage}, {self.basis}"
        )
        if self.capped_by:
            text += f". {self.capped_by} ends the sweep there"
        return text


@dataclass
class NoEstimate:
    """Takes the place of an Estimate where none is possible."""

    reason: str

    def to_json(self) -> None:
        """Return None, which a plan's JSON has in place of the numbers."""
        return None

    def text(self) -> str:
        """Return a line that says why there is no estimate, and how to get one."""
        return f"No estimate of time or cost, since {self.reason}. {PROBE_ADVICE}"


class _TimedWork(NamedTuple):
    work: Work
    whole_run_seconds: float


class _BudgetCap(NamedTuple):
    affordable_share: float  # the fraction of the remaining work that the budget pays for
    key: str  # of the limit that sets it, or empty if all is paid for


class Estimator:
    """Multiplies the remaining work by the run times, and allows for pruning, shared steps, the budget and slots."""

    def __init__(
        self,
        spec: Spec,
        history: History,
        stored_configurations: list[list[TrialSpec]],
        earlier: Sequence[EarlierSweep],
        share_after_sharing: float,
        reruns: Collection[str] = (),
    ) -> None:
        """Prepare an estimate, without working it out yet.

        `share_after_sharing` is the fraction of the remaining steps that is trained, when steps that several trials
        have in common count once. `earlier` are other sweeps whose trials may give run times. `reruns` are the
        stored trials that start again from nothing.
        """
        self._spec = spec
        self._history = history
        self._configurations = stored_configurations
        self._reruns = reruns
        self._share_after_sharing = share_after_sharing
        self._timings = Timings(spec, history, stored_configurations, earlier)
        self._is_priced = any(planned.first.resources.price is not None for planned in spec.cells)

    def estimate(self) -> Estimate | NoEstimate:
        """Return the estimate, or the reason why there is none."""
        if self._spec.provisional:
            return NoEstimate(reason="its trials wait for the sweeps that it needs")
        limit_key = self._limit_already_reached()
        if limit_key and not self._reruns:
            return Estimate(seconds=0, usage=Usage(), priced=self._is_priced, capped_by=limit_key)
        remaining = RemainingWork(self._spec, self._history, self._configurations, self._timings, self._reruns)
        try:
            timed_work = [
                _TimedWork(work=work, whole_run_seconds=self._timings.whole_run_seconds(work.example))
                for work in remaining
                if work.runs > 0
            ]
        except CannotEstimate as error:
            return NoEstimate(reason=str(error))
        if not timed_work:
            return self.nothing_left()
        return self._add_up(timed_work)

    def nothing_left(self) -> Estimate:
        """Return the estimate of a sweep that has nothing to run."""
        return Estimate(seconds=0, usage=Usage(), priced=self._is_priced)

    def _limit_already_reached(self) -> str:
        """Return the key of the limit that ended the last run, or "" if none did or the spec has changed since."""
        last_run = self._history.runs[-1] if self._history.runs else None
        if last_run and last_run.end and last_run.end.limit and last_run.spec == writing.merged(self._spec.document):
            return last_run.end.limit
        return ""

    def _add_up(self, timed_work: list[_TimedWork]) -> Estimate:
        """Return the wall time and usage of as much of this work as the budget pays for. There must be some work."""
        all_work = [item.work for item in timed_work]
        # The times may come from several sources (sets of stored trials). The first one used gives the devices and the
        # startup time for all.
        first_source = next(iter(self._timings.used.values()))
        devices = sorted({sample.record.device or "" for sample in first_source.samples})
        slot_seconds = self._slot_seconds(timed_work, first_source.startup_seconds)
        usage = Usage.total(
            usage_of(work.example, seconds, on_cpu=devices == ["cpu"])
            for work, seconds in zip(all_work, slot_seconds, strict=True)
        )

        cap = self._budget_cap(usage)
        total_seconds = cap.affordable_share * sum(slot_seconds)
        total_runs = cap.affordable_share * sum(work.runs for work in all_work)
        slots = min(self._usual_slots(), max(round(total_runs), 1))
        # The last trials are taken to end evenly spread over one run's time. The slots then stand idle for 0, 1/slots,
        # 2/slots, ... of a run, and the mean of that adds to the wall time.
        mean_run_seconds = total_seconds / max(total_runs, 1)
        idle_tail = mean_run_seconds * (slots - 1) / (2 * slots)
        launch_seconds = self._launch_seconds() if total_seconds else 0.0
        return Estimate(
            seconds=total_seconds / slots + idle_tail + launch_seconds,
            usage=Usage(device_hours=cap.affordable_share * usage.device_hours, cost=cap.affordable_share * usage.cost),
            priced=self._is_priced,
            slots=slots,
            basis=self._basis(devices, all_work[0].example, first_source),
            capped_by=cap.key,
            is_upper_bound=self._spec.open_ended,
        )

    def _slot_seconds(self, timed_work: list[_TimedWork], startup_seconds: float) -> list[float]:
        """Return the time that each item takes in slots. Sharing and pruning shorten training, but not starting up."""
        fraction_after_pruning = self._share_after_pruning(
            sum(work.runs for work, _ in timed_work if not work.is_repeat)
        )
        slot_seconds = []
        for work, whole_run_seconds in timed_work:
            training_seconds = (whole_run_seconds - startup_seconds) * self._share_after_sharing
            if not work.is_repeat:
                training_seconds *= fraction_after_pruning
            slot_seconds.append(work.runs * (startup_seconds + training_seconds))
        return slot_seconds

    def _share_after_pruning(self, unpruned_runs: float) -> float:
        """Return the fraction of the remaining training that is expected to take place, given that trials are pruned.

        `unpruned_runs` is that training without pruning, in whole runs and without repeats, which are never pruned.
        The fraction is 1 if the scheduler does not prune, or if no timed trial has a report to go by. It is also 1 for
        an open-ended search, which is counted at its cap.
        """
        spec = self._spec
        options = spec.settings.scheduler
        reported = [record for record in self._timings.sampled_records() if record.reports]
        if not options.kind.prunes or spec.open_ended or not reported or not unpruned_runs:
            return 1.0
        # A scope is a group of trials that compete with each other: one cell, or the whole sweep.
        scope_count = len(spec.cells) if options.by_cell(spec.searched) else 1
        search = self._progress_of_one_scope(reported, scope_count)
        # Schedulers divide by the length of a run, which is zero if the timed trials reported no progress.
        runs_per_scope = schedulers.load(options).expected_runs(options, search) if search.end else search.size
        return min(scope_count * runs_per_scope / unpruned_runs, 1)

    def _progress_of_one_scope(self, reported: list[TrialRecord], scope_count: int) -> SearchProgress:
        """Return the size and the progress of one scheduler's search, averaged over the `scope_count` schedulers.

        `reported` are the timed trials that have reports. They give the length of a run and the progress at its first
        report.
        """
        spec = self._spec
        end = 1.0 if spec.recipe.knows_run_length else statistics.median(record.progress for record in reported)
        first_reports = [
            next((report.progress for report in record.reports if report.progress), end) for record in reported
        ]
        first_records = [self._history.trials.get(trials[0].id) for trials in self._configurations]
        started = [record for record in first_records if record and record.starts]
        return SearchProgress(
            size=min(sum(planned.size for planned in spec.cells), spec.total) / scope_count,
            first_report=statistics.median(first_reports),
            end=end,
            started=len(started) / scope_count,
            spent=sum(self._timings.share_done(record) for record in started) / scope_count,
        )

    def _budget_cap(self, needed: Usage) -> _BudgetCap:
        """Return how much of the needed usage the rest of the budget pays for."""
        spent = spent_so_far(self._spec, self._history)
        caps = [_BudgetCap(affordable_share=1.0, key="")]
        for name, limit in limits_of(self._spec).items():
            needed_amount = getattr(needed, name)
            if needed_amount:
                amount_left = max(limit - getattr(spent, name), 0)
                caps.append(_BudgetCap(affordable_share=amount_left / needed_amount, key=f"limits.{name}"))
        return min(caps)

    def _usual_slots(self) -> int:
        """Return how many trials will run at once, going by earlier runs, since a plan does not ask the cluster."""
        records = [record for times in self._timings.used.values() for record in times.records]
        slots_seen = 1 + max((span.slot for record in records for span in record.spans), default=0)
        concurrency = self._spec.settings.limits.concurrency
        if not concurrency:
            return slots_seen
        # The slots seen only show the cluster's size if this spec's trials used them, and no limit capped them.
        last_spec = self._history.runs[-1].spec if self._history.runs else {}
        last_run_was_capped = last_spec.get("limits", {}).get("concurrency") == slots_seen
        cluster_may_have_more = THIS_SWEEP not in self._timings.used or last_run_was_capped
        return concurrency if cluster_may_have_more else min(concurrency, slots_seen)

    def _launch_seconds(self) -> float:
        """Return the time from the command to its first trial, in the latest run that started any."""
        starts = [span.start for record in self._history.trials.values() for span in record.spans]
        for run in reversed(self._history.runs):
            later_starts = [start for start in starts if start > run.time]
            if later_starts:
                return min(later_starts) - run.time
        return 0.0

    def _basis(self, devices: list[str], example: TrialSpec, first_source: RunTimes) -> str:
        """Return a phrase that says which trials on which devices the estimate rests on, and what it assumes.

        `example` is a trial that is still to run. The phrase names those of its params whose values were never timed.
        """
        sources = [
            f"{format_count(len(times.samples), 'trial')} of {name}" for name, times in self._timings.used.items()
        ]
        text = f"going by {' and '.join(sources)}"
        if all(devices):
            text += f" on {' and '.join(devices)}"
        untimed_params = _params_with_untimed_values(example, first_source)
        if untimed_params:
            text += f", as if {' and '.join(untimed_params[:MAX_PARAMS_IN_CAVEAT])} had no effect on the time"
        return printable(text)


def _params_with_untimed_values(trial: TrialSpec, times: RunTimes) -> list[str]:
    """Return the keys under `params` for which all timed trials had one value, while this trial has another.

    Nothing tells how the time of a user's code depends on a param that has never varied. Searched keys are left out.
    """
    timed_configs = [flatten(sample.record.config) for sample in times.samples]
    keys = []
    for key, value in flatten(trial.shown()).items():
        if not key.startswith("params.") or key in trial.cell.searched:
            continue
        timed_value = timed_configs[0].get(key)
        if timed_value != value and all(config.get(key) == timed_value for config in timed_configs):
            keys.append(key)
    return keys
