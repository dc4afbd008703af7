"""How long trials take, from those that have run."""

import bisect
import statistics
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.core.trial_record import Span, TrialRecord
from orchestrator.core.values import flatten
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.trials import TrialSpec

MOST_SAMPLES = 200
LONGEST_GAP = 2.0  # seconds between two attempts on one worker


def pace(record: TrialRecord) -> float | None:
    """Seconds for a unit of progress, between reports of one attempt. So it leaves out the time to start."""
    reports, seconds, progress = record.reports, 0.0, 0.0
    own = bisect.bisect_right(reports, record.shared_steps, key=lambda x: x.step) if record.origin else 0
    edges = [max(bisect.bisect_left(reports, span.number, key=lambda x: x.number), own) for span in record.spans]
    for first, after in zip(edges, [*edges[1:], len(reports)], strict=False):
        if after - first > 1:
            seconds += reports[after - 1].time - reports[first].time
            progress += reports[after - 1].progress - reports[first].progress
    return seconds / progress if seconds > 0 and progress > 0 else None


def hard_end(record: TrialRecord, recipe: Recipe) -> tuple[float, float]:
    """For a built-in recipe: the progress that it has come to, also between reports, and that at which it ends."""
    steps = recipe.size_model.steps(flatten(record.config), record)
    if not steps or not steps[1]:
        return record.progress, 1.0
    return max(record.progress, record.step / steps[1]), steps[0] / steps[1]


class _Sample(NamedTuple):
    record: TrialRecord
    training: float  # seconds of a whole run
    start: float | None  # and those before it trains, where they can be told apart


class RunTimes:
    """A built-in recipe's are scaled by FLOPs. What is left over follows the params, where those explain it."""

    def __init__(self, records: Iterable[TrialRecord], recipe: Recipe) -> None:
        self.recipe = recipe
        started = [x for x in records if x.starts and x.state not in ("failed", "diverged")]
        self.records = started
        self._trends: dict[object, Any] = {}

    @cached_property
    def samples(self) -> list[_Sample]:
        """For your own code, only a completed trial tells how long a run is."""
        usable = [x for x in self.records if x.state == "completed" or self.recipe.knows_run_length]
        found = [x for x in map(self._sample, usable[-MOST_SAMPLES:]) if x]
        return found if (not self.recipe.knows_run_length) else [x for x in found if x.start is not None] or found

    def _sample(self, record: TrialRecord) -> _Sample | None:
        reached, end = (record.progress,) * 2 if (not self.recipe.knows_run_length) else hard_end(record, self.recipe)
        seconds = record.clock + record.busy_seconds - record.seconds
        if seconds <= 0 or not (reached or record.state == "completed"):
            return None
        if not (speed := pace(record)) or ((not self.recipe.knows_run_length) and speed * end > seconds):
            return _Sample(record, seconds * end / reached if reached else seconds, None)
        return _Sample(record, speed * end, max(seconds - speed * reached, 0) / record.starts)

    @cached_property
    def start(self) -> float:
        """Of one attempt. The first on each worker pays for imports and for preparing data, which the next does not."""
        ends = sorted((span.slot, span.end) for record in self.records for span in record.spans if span.end)

        def is_warm(span: Span) -> bool:
            at = bisect.bisect(ends, (span.slot, span.start))
            return bool(at) and ends[at - 1] > (span.slot, span.start - LONGEST_GAP)

        timed = [x for x in self.samples if x.start is not None]
        warm = [x for x in timed if all(map(is_warm, x.record.spans))]
        usable = warm or (
            timed if (not self.recipe.knows_run_length) else []
        )  # your own code may do the same work each time
        return statistics.median_low([x.start or 0.0 for x in usable] or [0.0])

    def whole(self, trial: TrialSpec) -> float | None:
        """The seconds from nothing to its end. None where no trial like it has run."""
        if not self.samples:
            return None
        values = flatten(trial.shown())
        if (workload := self.recipe.size_model.workload(values)) not in self._trends:
            self._trends[workload] = self._fit(workload)
        if not self._trends[workload]:
            return None
        sibling, columns, trend = self._trends[workload]
        return self.start + float(trend(columns.rows([values | trial.params]))[0]) * self._work(values, sibling)

    def _work(self, values: Mapping[str, Any], sibling: TrialRecord) -> float:
        """For each worker."""
        work, workers = self.recipe.size_model.work(values, sibling), values.get("resources.workers")
        return work / (workers if isinstance(workers, int) else 1) if work else 1.0

    def _fit(self, workload: object) -> Any:
        from orchestrator.search.models.columns import Columns, Trend

        configs = [(x, flatten(x.record.config)) for x in self.samples]
        if not (alike := [(x, values) for x, values in configs if self.recipe.size_model.workload(values) == workload]):
            return None
        sibling, columns = alike[-1][0].record, Columns([x.record.params for x, _ in alike])
        rows = columns.rows([values | x.record.params for x, values in alike])
        return sibling, columns, Trend(rows, [x.training / self._work(values, sibling) for x, values in alike])
