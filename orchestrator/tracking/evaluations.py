"""Works out what a trial's run lacks of the evaluations of its weights."""

import math
import time
from collections.abc import Mapping

from orchestrator.core.records import Evaluation, Report
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.tracking.adapter import Point
from orchestrator.tracking.points import to_milliseconds


class EvaluationUpdate:
    """Compares the evaluations of the weights that go with a trial's score with those that its run holds.

    A tracker shows a metric's last value, and cannot forget one. So a result that replaces another gets a later step,
    and a metric that no longer holds becomes NaN.

    Attributes:
        points: The metrics to write.
        tags: The tag `sweep.evaluation.NAME` of each evaluation that has changed, which says how it ended.
        note: What the run holds once those are written. See `SyncNote.evaluated`.
    """

    def __init__(self, trial: TrialRecord, report: Report | None, held: Mapping[str, tuple[str, int]]) -> None:
        self.points: list[Point] = []
        self.tags: dict[str, str] = {}
        self.note = dict(held)
        results = trial.evaluations_of(report)
        for name in sorted(results.keys() | held.keys()):
            result = results.get(name)
            metrics = result["metrics"] if result else {}
            status = _status(result)
            held_digest, held_step = held.get(name, ("", -1))
            new_digest = digest([metrics, status])
            if new_digest == held_digest:
                continue
            outdated = _all_metric_names(trial, name) if name in held else []
            values = dict.fromkeys(outdated, math.nan) | metrics
            step = max(report.step if report else 0, held_step + 1)
            when = to_milliseconds(result["time"] if result else time.time())
            self.points += [Point(key=metric, value=value, time=when, step=step) for metric, value in values.items()]
            self.tags[f"sweep.evaluation.{name}"] = status
            self.note[name] = (new_digest, step)


def _status(result: Evaluation | None) -> str:
    if result is None:
        return "outdated"
    if result["error"]:
        return f"failed: {result['error']}"
    return f"completed on {result['sample']}" if result["sample"] else "completed"


def _all_metric_names(trial: TrialRecord, name: str) -> list[str]:
    """Return the metrics that the evaluation with this name has ever given for a trial."""
    results = [*trial.past_evaluations, *trial.evaluations.values()]
    return [metric for result in results if result["name"] == name for metric in result["metrics"]]
