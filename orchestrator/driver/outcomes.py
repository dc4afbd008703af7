"""What a trial's reports mean for its fate, in a sweep and under `sweep debug` alike."""

import math
from collections.abc import Sequence

from orchestrator.core.config import did_you_mean
from orchestrator.core.messages import Reported
from orchestrator.core.records import Report, StateChange


def never_reported(objectives: Sequence[str], reports: Sequence[Report], returned: str | None = None) -> str:
    """`returned` describes what its function gave back, if that was no result."""
    names = sorted({name for report in reports for name in report.metrics})
    metric = next((metric for metric in objectives if metric not in names), ", ".join(objectives))
    said = f"It reported: {', '.join(names[:50])}." if names else "It reported nothing."
    if returned:
        example = ", ".join(f"{name!r}: ..." for name in objectives)
        number = "a number, or " * (len(objectives) == 1)
        said = f"It returned {returned}. Return {number}a dict such as {{{example}}}."
    return f"The trial did not report its objective, {metric}. {said}{did_you_mean(metric, names)}"


def repeats_the_last(message: Reported, earlier: Sequence[Report]) -> bool:
    """A function may return what it has just reported, with its weights."""
    return bool(message.returned and earlier and message.report.metrics.items() <= earlier[-1].metrics.items())


def ending_at(
    report: Report, earlier: Sequence[Report], objectives: Sequence[str], must_have_objective: bool
) -> StateChange | None:
    """If the trial cannot go on from this report. A built-in recipe may give its objective at a later one."""
    if broken := [metric for metric in objectives if not math.isfinite(report.metrics.get(metric, 0))]:
        cause = f"{broken[0]} was {report.metrics[broken[0]]} at step {report.step}."
        return StateChange(report.id, "diverged", error=cause)
    missing = [metric for metric in objectives if metric not in report.metrics]
    if missing and must_have_objective and not any(missing[0] in other.metrics for other in earlier):
        return StateChange(report.id, "failed", error=never_reported(objectives, [*earlier, report]))
    return None
