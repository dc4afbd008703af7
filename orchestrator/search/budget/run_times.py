"""Estimates how long trials take, from those that have run."""

import bisect
import itertools
import statistics
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.core.trial_record import Span, TrialRecord
from orchestrator.core.values import flatten
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.trials import TrialSpec

if TYPE_CHECKING:
    from orchestrator.search.models.columns import Columns
    from orchestrator.search.models.power_law import PowerLaw

MAX_SAMPLES = 200
SAME_WORKER_GAP = 2.0  # an attempt that follows another in its slot within so many seconds got the same worker


def pace(record: TrialRecord) -> float | None:
    """Return the seconds that the trial takes for a unit of progress, or None if its reports do not tell.

    Only the time between reports of one attempt counts, so starting up and shared steps are left out.
    """
    reports = record.reports
    inherited_reports = 0
    if record.origin:
        inherited_reports = bisect.bisect_right(reports, record.shared_steps, key=lambda report: report.step)
    first_report_of_each_attempt = [
        max(bisect.bisect_left(reports, span.number, key=lambda report: report.number), inherited_reports)
        for span in record.spans
    ]
    seconds = 0.0
    progress = 0.0
    for start, stop in itertools.pairwise([*first_report_of_each_attempt, len(reports)]):
        if stop - start > 1:
            seconds += reports[stop - 1].time - reports[start].time
            progress += reports[stop - 1].progress - reports[start].progress
    return seconds / progress if seconds > 0 and progress > 0 else None


class RunExtent(NamedTuple):
    """How far a trial has come, and where it ends, both as progress."""

    reached: float
    end: float


def run_extent(record: TrialRecord, recipe: Recipe) -> RunExtent:
    """Return how far a trial has come, also between reports, for a recipe that knows the run's length.

    Progress is then a fraction of the schedule's length, so the end lies before 1 if `train.hard_stop` is set.
    """
    steps = recipe.size_model.steps(flatten(record.config), record)
    last_step, schedule_length = steps or (0, 0)
    if not schedule_length:
        return RunExtent(reached=record.progress, end=1.0)
    return RunExtent(reached=max(record.progress, record.step / schedule_length), end=last_step / schedule_length)


class TimedRun(NamedTuple):
    """What one stored trial says about the time of a whole run."""

    record: TrialRecord
    training_seconds: float  # of a whole run
    startup_seconds: float | None  # of one attempt, before it trains. None if they count among the training seconds


class _WorkloadFit(NamedTuple):
    """A model of the seconds for a unit of work, among the trials of one workload."""

    sibling: TrialRecord  # the latest of those trials, whose measurements of the data serve for all
    columns: "Columns"
    seconds_per_work: "PowerLaw"


class RunTimes:
    """Predicts a trial's time by its FLOPs, where the recipe can tell them, and by its params, where those explain it.

    Attributes:
        records: The given trials that have started, and have neither failed nor diverged.
    """

    def __init__(self, records: Iterable[TrialRecord], recipe: Recipe) -> None:
        self._recipe = recipe
        self.records = [record for record in records if record.starts and record.state not in ("failed", "diverged")]
        self._fits: dict[Hashable, _WorkloadFit | None] = {}

    @cached_property
    def samples(self) -> list[TimedRun]:
        """The latest trials that tell the time of a run. Unless the recipe knows its length, only completed ones do."""
        knows_run_length = self._recipe.knows_run_length
        usable = [record for record in self.records if knows_run_length or record.state == "completed"]
        samples = [sample for sample in map(self._time_run, usable[-MAX_SAMPLES:]) if sample]
        with_startup = [sample for sample in samples if sample.startup_seconds is not None]
        return with_startup if knows_run_length and with_startup else samples

    def _time_run(self, record: TrialRecord) -> TimedRun | None:
        """Extrapolate a trial's time to a whole run. Return None if it has taken no time or made no progress."""
        knows_run_length = self._recipe.knows_run_length
        if knows_run_length:
            reached, end = run_extent(record, self._recipe)
        else:
            reached = record.progress
            end = record.progress
        seconds = record.clock + record.busy_seconds - record.seconds  # since it last started from nothing
        if seconds <= 0 or not (reached or record.state == "completed"):
            return None

        # With a pace, the time that training does not explain is startup. Without one, the total time is scaled up.
        seconds_per_progress = pace(record)
        if seconds_per_progress and (knows_run_length or seconds_per_progress * end <= seconds):
            startup_seconds = max(seconds - seconds_per_progress * reached, 0) / record.starts
            return TimedRun(record=record, training_seconds=seconds_per_progress * end, startup_seconds=startup_seconds)
        whole_run_seconds = seconds * end / reached if reached else seconds
        return TimedRun(record=record, training_seconds=whole_run_seconds, startup_seconds=None)

    @cached_property
    def startup_seconds(self) -> float:
        """The usual time from the start of an attempt until it trains.

        The first attempt on each worker pays for imports and for preparing data, so later ones are preferred.
        """
        slot_ends = sorted((span.slot, span.end) for record in self.records for span in record.spans if span.end)

        def had_warm_worker(span: Span) -> bool:
            """Tell whether another attempt ended in the same slot just before this one started."""
            index = bisect.bisect(slot_ends, (span.slot, span.start))
            return index > 0 and slot_ends[index - 1] > (span.slot, span.start - SAME_WORKER_GAP)

        timed = [sample for sample in self.samples if sample.startup_seconds is not None]
        usable = [sample for sample in timed if all(map(had_warm_worker, sample.record.spans))]
        if not usable and not self._recipe.knows_run_length:
            usable = timed  # the user's own code may do the same work at each start
        if not usable:
            return 0.0
        return statistics.median_low(sample.startup_seconds or 0.0 for sample in usable)

    def whole_run_seconds(self, trial: TrialSpec) -> float | None:
        """Return the seconds that the trial takes from nothing to its end, or None if no trial like it has run."""
        if not self.samples:
            return None
        values = flatten(trial.shown())
        workload = self._recipe.size_model.workload(values)
        if workload not in self._fits:
            self._fits[workload] = self._fit(workload)
        fit = self._fits[workload]
        if fit is None:
            return None
        rows = fit.columns.rows([values | trial.params])
        seconds_per_work = float(fit.seconds_per_work.predict(rows)[0])
        return self.startup_seconds + seconds_per_work * self._work_per_worker(values, fit.sibling)

    def _work_per_worker(self, values: Mapping[str, Any], sibling: TrialRecord) -> float:
        """Return a number that is proportional to each worker's FLOPs in a whole run, or 1 if that is unknown.

        `values` is the trial's flattened config. `sibling` is a stored trial whose measurements of the data are used.
        """
        work = self._recipe.size_model.work(values, sibling)
        if not work:
            return 1.0
        workers = values.get("resources.workers")
        return work / (workers if isinstance(workers, int) else 1)

    def _fit(self, workload: Hashable) -> _WorkloadFit | None:
        """Fit the seconds for a unit of work to the params of this workload's samples. Return None if it has none."""
        # These import numpy, which a plan of a new sweep does not need.
        from orchestrator.search.models.columns import Columns
        from orchestrator.search.models.power_law import PowerLaw

        alike: list[tuple[TimedRun, dict[str, Any]]] = []
        for sample in self.samples:
            values = flatten(sample.record.config)
            if self._recipe.size_model.workload(values) == workload:
                alike.append((sample, values))
        if not alike:
            return None
        records = [sample.record for sample, _ in alike]
        sibling = records[-1]
        columns = Columns([record.params for record in records])
        rows = columns.rows([values | sample.record.params for sample, values in alike])
        rates = [sample.training_seconds / self._work_per_worker(values, sibling) for sample, values in alike]
        return _WorkloadFit(sibling=sibling, columns=columns, seconds_per_work=PowerLaw(rows, rates))
