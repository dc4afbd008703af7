"""Decides which of a trial's values a tracker gets. A tracker cannot forget a value, so each choice is final.

A trial has reports, by which it is scored, and logged values, which may be many more. `max_points` limits only the
logged values, for each metric. Both come in ledger records, which are numbered in order within each trial.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import is_number
from orchestrator.store.metrics import Metrics
from orchestrator.tracking.adapter import Point

if TYPE_CHECKING:
    import pyarrow

# A logged value's metric, value, time, step, attempt and record number. A plain tuple, since there are millions.
Row = tuple[str, float, int, int, int, int]

BATCH_SIZE = 10_000  # values
HORIZON = 1e8  # the picks for a running trial are spaced so as to last for this many values of one metric


def to_milliseconds(seconds: float) -> int:
    """Return a time as trackers take it."""
    return int(seconds * 1000)


def count_logged_after(trial: TrialRecord, record_number: int) -> int:
    """Return about how many of a trial's logged values come after this record, and have not been taken back."""
    after = max(record_number, trial.void_logs)  # the logs up to record `void_logs` have been taken back
    estimates: list[float] = []
    for part in trial.parts:  # each is a metrics file, whose rows are assumed to be spread evenly over its records
        if part.last > after:
            fraction_after = min((part.last - after) / (part.last - part.first + 1), 1)
            estimates.append(max(part.rows * fraction_after, 1))
    in_ledger = sum(len(log.metrics) for log in trial.logs if log.number > after)
    return int(sum(estimates)) + in_ledger


class _RepeatFilter:
    """Drops the steps that a resumed attempt makes again, so that those keep their first value.

    Attributes:
        latest: The step and the value of each metric that was last let through.
    """

    def __init__(self) -> None:
        self.latest: dict[str, tuple[int, float]] = {}
        self._steps_of_earlier_attempts: dict[str, int] = {}  # the last of each metric
        self._attempt = 0

    def admit(self, metric: str, step: int, value: float, attempt: int) -> bool:
        """Return whether the next value is new, and take note of it if so.

        It is not new if an earlier attempt had reached its step, or if it equals the metric's last step and value.
        """
        if attempt != self._attempt:
            self._attempt = attempt
            self._steps_of_earlier_attempts = {name: last_step for name, (last_step, _) in self.latest.items()}
        if step <= self._steps_of_earlier_attempts.get(metric, -1) or (step, value) == self.latest.get(metric):
            return False
        self.latest[metric] = (step, value)
        return True


class _Thinning:
    """Picks which logged values of a running trial are sent, at most half of `max_points` for each metric.

    The trial's length is not known yet, so the gaps between picks grow exponentially. The other half of `max_points`
    is kept for `PointFeed.remaining_points`, which spreads it evenly once the trial has ended.

    Attributes:
        seen, picked: How many values of each metric have been offered, and how many of those were picked.
    """

    def __init__(self, max_points: int | None) -> None:
        self.seen: Counter[str] = Counter()
        self.picked: Counter[str] = Counter()
        self._max_points = max_points

    def pick(self, metric: str) -> bool:
        """Return whether a metric's next value is sent. The picks lie ever further apart. With no limit, all are."""
        if not self._max_points:
            return True
        index = self.seen[metric]
        self.seen[metric] = index + 1
        picked = self.picked[metric]
        max_picks = self._max_points // 2
        if picked >= max_picks:
            return False
        # This index is 0 for the first pick, rises by at least 1 with each, and would reach HORIZON after the last.
        next_index_to_pick = picked + int(HORIZON ** (picked / max_picks)) - 1
        if index < next_index_to_pick:
            return False
        self.picked[metric] = picked + 1
        return True


class PointFeed:
    """Gives one trial's values in order, each once.

    A new feed reads the trial from its start, to learn what an earlier writer has sent.
    """

    def __init__(self, metrics: Metrics, max_points: int | None) -> None:
        self._metrics = metrics
        self._max_points = max_points
        self._last_report_read = 0  # a record's number
        self._last_log_read = 0
        self._report_filter = _RepeatFilter()
        self._log_filter = _RepeatFilter()
        self._thinning = _Thinning(max_points)
        self._reported: set[tuple[str, int, float]] = set()  # a value that is also logged is sent only once

    def report_points(self, trial: TrialRecord, after: int, last_step_held: Callable[[str], int]) -> list[Point]:
        """Return the points of the reports, and of PBT's changes, that come after the record numbered `after`.

        Each report is read only once, so a second call does not return its points again. `last_step_held` gives the
        last step that the tracker had of a metric when it was opened. Attempts after the first may repeat steps, so
        their points up to that step are left out.
        """
        attempt_starts = [span.number for span in trial.spans]
        first_unread = bisect.bisect_right(trial.reports, self._last_report_read, key=lambda report: report.number)
        points: list[Point] = []
        for report in trial.reports[first_unread:]:
            self._last_report_read = report.number
            attempt = bisect.bisect(attempt_starts, report.number)
            step = report.step
            for metric, value in report.metrics.items():
                self._reported.add((metric, step, value))
                if not self._report_filter.admit(metric, step, value, attempt) or report.number <= after:
                    continue
                is_held_already = attempt != 1 and step <= last_step_held(metric)
                was_sent_as_log = (step, value) == self._log_filter.latest.get(metric)
                if not is_held_already and not was_sent_as_log:
                    points.append(Point(key=metric, value=value, time=to_milliseconds(report.time), step=step))
        return points + _pbt_points(trial, after)

    def skip_reports(self, trial: TrialRecord) -> None:
        """Read all reports without giving their points, so that logged values which repeat them are left out."""
        self.report_points(trial, after=trial.count, last_step_held=lambda metric: -1)

    def logged_points(self, trial: TrialRecord, after: int) -> Iterator[tuple[list[Point], int]]:
        """Yield batches of the logged values that come after the given record, each with its last record's number."""
        self._last_log_read = max(self._last_log_read, trial.void_logs)
        for rows in _row_batches(self._metrics.tables(trial, self._last_log_read)):
            points: list[Point] = []
            for metric, value, time, step, attempt, record_number in rows:
                is_picked = self._log_filter.admit(metric, step, value, attempt) and self._thinning.pick(metric)
                if is_picked and record_number > after and (metric, step, value) not in self._reported:
                    points.append(Point(metric, value, time, step))
            self._last_log_read = rows[-1][-1]  # the last row's record number
            yield points, self._last_log_read

    def remaining_points(self, trial: TrialRecord) -> Iterator[list[Point]]:
        """Yield batches of the values that fill up `max_points`, once the trial has ended and `logged_points` is done.

        They are spread evenly over the values that were not picked before, and include the last of those.
        """
        log_filter = _RepeatFilter()
        first_thinning = _Thinning(self._max_points)  # it repeats the choice that `logged_points` made
        passed_over: Counter[str] = Counter()
        for rows in _row_batches(self._metrics.tables(trial, trial.void_logs)):
            points: list[Point] = []
            for metric, value, time, step, attempt, _ in rows:
                if not log_filter.admit(metric, step, value, attempt) or first_thinning.pick(metric):
                    continue
                points_left = (self._max_points or 0) - self._thinning.picked[metric]
                candidates = self._thinning.seen[metric] - self._thinning.picked[metric]
                index = passed_over[metric]
                passed_over[metric] = index + 1
                # The candidates are cut into `points_left` equal stretches, and the last value of each is sent.
                ends_a_stretch = (index + 1) * points_left // candidates > index * points_left // candidates
                if ends_a_stretch and (metric, step, value) not in self._reported:
                    points.append(Point(metric, value, time, step))
            yield points


def _pbt_points(trial: TrialRecord, after: int) -> list[Point]:
    """Return the numeric values that PBT has given a trial after the given record, as metrics under `pbt/`.

    The first change comes with the values that the trial began with, at step 0.
    """
    points: list[Point] = []
    for index, change in enumerate(trial.changes):
        span = trial.spans[change["attempt"] - 1]
        if span.number <= after:
            continue
        if index == 0:
            points += _param_points(trial.params, step=0, seconds=span.start)
        points += _param_points(change["params"], step=change["step"], seconds=span.start)
    return points


def _param_points(params: Mapping[str, Any], step: int, seconds: float) -> list[Point]:
    return [
        Point(key=f"pbt/{key}", value=float(value), time=to_milliseconds(seconds), step=step)
        for key, value in params.items()
        if is_number(value)
    ]


def _row_batches(tables: Iterator["pyarrow.Table"]) -> Iterator[list[Row]]:
    """Yield the tables' rows in batches of about BATCH_SIZE. No batch is empty, or ends within a record."""
    for table in tables:
        record_numbers = table["record"].to_numpy()
        start = 0
        while start < len(record_numbers):
            last_record = record_numbers[min(start + BATCH_SIZE, len(record_numbers)) - 1]
            end = int(record_numbers.searchsorted(last_record, side="right"))
            batch = table.slice(start, end - start)
            milliseconds = batch["time"].cast("int64")
            columns = [batch["metric"], batch["value"], milliseconds, batch["step"], batch["attempt"], batch["record"]]
            yield list(zip(*(column.to_numpy().tolist() for column in columns), strict=True))
            start = end
