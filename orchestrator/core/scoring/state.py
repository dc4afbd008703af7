"""Derives a trial's state under the present objectives from its reports and from the state in the ledger.

The ledger says how a trial ended under the objectives of its time. Those decided whether it diverged, whether it lacked
its metric and whether it was pruned, so under other objectives that state may no longer be true. The derived state is
never stored, which makes it free to change the objective and to change it back.
"""

import math
from collections.abc import Sequence

from orchestrator.core.config import did_you_mean
from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import (
    Objective,
    any_has_objectives,
    diverged_metric,
    reported_metrics,
    scoring_rules,
)
from orchestrator.core.series import series_error
from orchestrator.core.trial_record import ENDED, Status, TrialRecord

LACKED_OBJECTIVE = "did not report its objective, "  # in the error of such a trial, followed by the metric's name
MAX_NAMES_SHOWN = 50
UNFINISHED_STATUS = Status(state="paused", reason="interrupt", error=None)


def present_status(stored: Status, trial: TrialRecord, objectives: Sequence[Objective]) -> Status:
    """Return the status that a trial has under these objectives, given the one that the ledger holds.

    - A trial that has ended with reports of another series than the one that counts has failed.
    - A trial with a NaN or infinite objective has diverged, however it went on.
    - A trial that another objective ended early is unfinished.
    - A trial that ran to its end without reporting the objective has failed.
    """
    if not objectives or stored.state in ("pending", "running"):
        return stored
    if trial.series and stored.state in ENDED:
        error = _wrong_series_error(trial, objectives)
        if error:
            return Status(state="failed", reason=None, error=error)
    metrics = reported_metrics(objectives)
    for report in trial.reports:
        metric = diverged_metric(report.metrics, metrics)
        if metric is not None:
            return Status(state="diverged", reason=None, error=divergence_error(report, metric))
    if _was_ended_by_another_objective(stored, trial, objectives):
        return UNFINISHED_STATUS
    if stored.state == "completed" and trial.reports and not any_has_objectives(trial.reports, metrics):
        return Status(state="failed", reason=None, error=missing_objective_error(metrics, trial.reports))
    return stored


def _wrong_series_error(trial: TrialRecord, objectives: Sequence[Objective]) -> str | None:
    read = (objective for objective in objectives if objective.metric in trial.series)
    errors = (series_error(objective.metric, trial.series[objective.metric], objective.series) for objective in read)
    return next(filter(None, errors), None)


def awaits_choice_of_series(trial: TrialRecord, objectives: Sequence[Objective]) -> bool:
    """Tell whether a whole trial has shown several series of an objective, among which the user has yet to pick."""
    for objective in objectives:
        choice = trial.series.get(objective.metric)
        if choice and choice["has_ended"] and not choice["evident"] and not objective.series:
            return True
    return False


def _was_ended_by_another_objective(stored: Status, trial: TrialRecord, objectives: Sequence[Objective]) -> bool:
    """Tell whether a trial whose present objectives are all finite was ended for the sake of an earlier one."""
    error = stored.error or ""
    if stored.state == "diverged":
        # A trainer also ends a trial whose training loss is not finite, and that holds under every objective.
        return any(error in _divergence_errors(report) for report in trial.reports)
    if stored.state == "pruned":
        rules = scoring_rules(objectives)
        pruned_under: object = (trial.verdict or {}).get("objective", rules)
        return pruned_under != rules
    if stored.state == "failed" and LACKED_OBJECTIVE in error:
        metrics = reported_metrics(objectives)
        lacked = error.partition(LACKED_OBJECTIVE)[2]
        lacked_a_present_metric = any(lacked.startswith((f"{metric}.", f"{metric},")) for metric in metrics)
        return not lacked_a_present_metric and any_has_objectives(trial.reports, metrics)
    return False


def divergence_error(report: Report, metric: str) -> str:
    """Return the error text of a trial whose objective is not finite in this report.

    The text is stored, and later tells which metric ended the trial. So keep its form.
    """
    return f"{metric} was {report.metrics[metric]} at step {report.step}."


def _divergence_errors(report: Report) -> list[str]:
    """Return the error text that each metric of the report would end a trial with, if it were the objective."""
    return [divergence_error(report, metric) for metric, value in report.metrics.items() if not math.isfinite(value)]


def missing_objective_error(metrics: Sequence[str], reports: Sequence[Report], returned: str | None = None) -> str:
    """Return the error text for a trial that did not report its objective.

    `metrics` are the names of the objectives. `returned` describes what the trial's function returned, if that could
    not be read as a result.
    """
    if not metrics:
        return "The trial saved no weights for its objective to be evaluated on. Save them into the trial's folder."
    reported_names = sorted({name for report in reports for name in report.metrics})
    never_reported = [metric for metric in metrics if metric not in reported_names]
    missing = never_reported[0] if never_reported else ", ".join(metrics)
    if returned:
        example = ", ".join(f"{name!r}: ..." for name in metrics)
        accepted = "a number, or a dict" if len(metrics) == 1 else "a dict"
        detail = f"It returned {returned}. Return {accepted} such as {{{example}}}."
    elif reported_names:
        detail = f"It reported: {', '.join(reported_names[:MAX_NAMES_SHOWN])}."
    else:
        detail = "It reported nothing."
    return f"The trial {LACKED_OBJECTIVE}{missing}. {detail}{did_you_mean(missing, reported_names)}"
