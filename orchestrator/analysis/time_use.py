"""Adds up the time that a sweep has taken: in trials, on devices and on the clock."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.outcomes.sweep_outcome import SweepOutcome


class RunSpan(NamedTuple):
    """The times at which one `sweep run` began and ended."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        """The length of the run."""
        return self.end - self.start


@dataclass(kw_only=True)
class TimeUse:
    """The time that a sweep has taken. The first two fields count its ranked trials, and the others all its runs."""

    trial_seconds: float
    worker_seconds: dict[str, float]  # by device
    wall_seconds: float
    busy_share: float | None  # the fraction of the worker groups' time spent on trials, in the runs that have ended


def time_use(outcome: SweepOutcome) -> TimeUse:
    """Return the time that a sweep has taken so far."""
    trial_seconds = 0.0
    worker_seconds: dict[str, float] = {}
    for record in outcome.records:
        seconds = record.busy_seconds
        trial_seconds += seconds
        if record.device:
            earlier_seconds = worker_seconds.get(record.device, 0)
            worker_seconds[record.device] = earlier_seconds + seconds * record.resource("workers")
    return TimeUse(
        trial_seconds=trial_seconds,
        worker_seconds=worker_seconds,
        wall_seconds=sum(span.seconds for span in run_spans(outcome.history)),
        busy_share=_busy_share(outcome.history),
    )


def _busy_share(history: History) -> float | None:
    """Return the fraction of their time in which the slots ran trials, or None if no ended run had a slot.

    A slot is the place of one worker group, which runs one trial at a time.
    """
    endings = [run.end for run in history.runs if run.end and run.end.slot_seconds]
    slot_seconds = sum(ending.slot_seconds for ending in endings)
    if not slot_seconds:
        return None
    return min(sum(ending.trial_seconds for ending in endings) / slot_seconds, 1)


def run_spans(history: History) -> list[RunSpan]:
    """Return when each run began and ended. A run that was killed, or still goes on, ends at its last sign of life."""
    trials = history.trials.values()
    signs_of_life = [trial.last_heard for trial in trials if trial.spans]
    signs_of_life += [span.end for trial in trials for span in trial.spans if span.end]
    next_starts = [*(run.time for run in history.runs[1:]), math.inf]
    spans = []
    for run, next_start in zip(history.runs, next_starts, strict=False):
        if run.end:
            end = run.end.time
        else:
            earlier_signs = [time for time in signs_of_life if time < next_start]
            end = max([run.time, *earlier_signs])
        spans.append(RunSpan(start=run.time, end=end))
    return spans
