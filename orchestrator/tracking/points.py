"""Which of a trial's values a tracker gets. A tracker cannot forget one, so each choice is final."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import is_number
from orchestrator.store.metrics import Metrics
from orchestrator.tracking.adapter import Point

BATCH = 10_000  # values
HORIZON = 1e8  # values of one metric that a running trial's share of max_points is spread over


class Repeats:
    """A resume repeats steps, and those keep their first value."""

    def __init__(self) -> None:
        self.latest: dict[str, tuple[int, float]] = {}
        self._floors: dict[str, int] = {}
        self._attempt = 0

    def is_new(self, name: str, step: int, value: float, attempt: int) -> bool:
        if attempt != self._attempt:
            self._attempt, self._floors = attempt, {key: x[0] for key, x in self.latest.items()}
        if step <= self._floors.get(name, -1) or (step, value) == self.latest.get(name):
            return False
        self.latest[name] = step, value
        return True


class Feed:
    """One trial's values, in order. It reads them again from the start to learn what an earlier writer has sent."""

    def __init__(self, metrics: Metrics, most: int | None) -> None:
        self._metrics, self._most = metrics, most
        self._reports_read = self._logs_read = 0
        self._reports, self._logs = Repeats(), Repeats()
        self._reported: set[tuple[str, int, float]] = set()
        self._seen, self._picked = Counter[str](), Counter[str]()

    def reports(self, trial: TrialRecord, done: int, held: Callable[[str], int]) -> list[Point]:
        """Those after record `done`. `held` gives the last step that the tracker had of a metric when it was opened."""
        starts, points = [span.number for span in trial.spans], []
        first = bisect.bisect_right(trial.reports, self._reports_read, key=lambda report: report.number)
        for report in trial.reports[first:]:
            attempt, self._reports_read = bisect.bisect(starts, report.number), report.number
            for name, value in report.metrics.items():
                wanted = self._reports.is_new(name, report.step, value, attempt) and report.number > done
                if wanted and (attempt == 1 or report.step > held(name)):
                    if (report.step, value) != self._logs.latest.get(name):
                        points.append(Point(name, value, int(report.time * 1000), report.step))
                self._reported.add((name, report.step, value))
        for at, change in enumerate(trial.changes):
            if (span := trial.spans[change["attempt"] - 1]).number > done:
                for step, params in [(0, trial.params)] * (not at) + [(change["step"], change["params"])]:
                    values = ((key, float(x)) for key, x in params.items() if is_number(x))
                    points += [Point(f"pbt/{key}", x, int(span.start * 1000), step) for key, x in values]
        return points

    def logs(self, trial: TrialRecord, done: int) -> Iterator[tuple[list[Point], int]]:
        """Batches of those after record `done`, each with the number of its last record."""
        self._logs_read = max(self._logs_read, trial.void_logs)
        for rows in _batches(self._metrics.tables(trial, self._logs_read)):
            points = [
                Point(name, value, time, step)
                for name, value, time, step, attempt, number in rows
                if self._logs.is_new(name, step, value, attempt) and self._is_picked(name) and number > done
                if (name, step, value) not in self._reported
            ]
            self._logs_read = rows[-1][-1]
            yield points, self._logs_read

    def _is_picked(self, name: str) -> bool:
        """A running trial's length is unknown, so it gets half of max_points, ever further apart."""
        index, picked = self._seen[name], self._picked[name] if self._most else 0
        self._seen[name] = index + 1
        if not self._most:
            return True
        if picked >= (share := self._most // 2) or index < picked + int(HORIZON ** (picked / share)) - 1:
            return False
        self._picked[name] += 1
        return True

    def rest(self, trial: TrialRecord) -> Iterator[list[Point]]:
        """For a trial that has ended, once `logs` is through: what is left of max_points, evenly, with the last."""
        again, passed = Feed(self._metrics, self._most), Counter[str]()
        for rows in _batches(self._metrics.tables(trial, trial.void_logs)):
            points = []
            for name, value, time, step, attempt, _ in rows:
                if again._logs.is_new(name, step, value, attempt) and not again._is_picked(name):
                    left, among = (self._most or 0) - self._picked[name], self._seen[name] - self._picked[name]
                    passed[name] += 1
                    if passed[name] * left // among > (passed[name] - 1) * left // among:
                        points += [Point(name, value, time, step)] * ((name, step, value) not in self._reported)
            yield points


def _batches(tables: Iterator[Any]) -> Iterator[list[tuple[Any, ...]]]:
    """None ends within a record."""
    for table in tables:
        numbers, start = table["record"].to_numpy(), 0
        while start < len(numbers):
            end = int(numbers.searchsorted(numbers[min(start + BATCH, len(numbers)) - 1], side="right"))
            own = table.slice(start, end - start)
            columns = [
                own["metric"],
                own["value"],
                own["time"].cast("int64"),
                own["step"],
                own["attempt"],
                own["record"],
            ]
            yield list(zip(*(column.to_numpy().tolist() for column in columns), strict=True))
            start = end


def unsent(trial: TrialRecord, done: int) -> int:
    """About how many logged values come after this record."""
    done = max(done, trial.void_logs)
    shares = (x.rows * min((x.last - done) / (x.last - x.first + 1), 1) for x in trial.parts if x.last > done)
    return int(sum(max(x, 1) for x in shares)) + sum(len(log.metrics) for log in trial.logs if log.number > done)
