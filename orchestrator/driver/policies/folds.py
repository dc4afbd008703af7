"""Notices that a function's own reports are folds, of which its last value is the mean.

The sweep is then scored by its trials' last values, so that the luckiest fold cannot win. Where the folds have
no mean, the user is asked to pick it.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.core.encoding import encode_metrics, to_json
from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.series import SeriesChoice, SeriesRow
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.capture.candidates import FEWEST_FOLDS, MOST_FOLDS, ends_with_its_mean
from orchestrator.recipes.capture.summary import Value, is_mean_of

FOLD = "fold"  # the metric by which a report says which fold it is of
MEAN = "folds.mean"
ALL = "folds.all"


class SeriesOffer(NamedTuple):
    """The ways to score a trial's reports, for the user to pick from."""

    choice: SeriesChoice
    stored_values: bytes  # the content of the trial's SERIES_FILE
    mean: float  # of the folds' scores


def is_result_of_folds(record: TrialRecord, returned: Report, metric: str) -> bool:
    """Tell whether a function has returned the result of the folds that it has reported, and not one more of them.

    That is so if it is their mean, or if the reports name several folds or begin again at an earlier step.
    """
    values = _values(record, metric)
    if metric not in returned.metrics or len(set(values)) < 2:
        return False
    begins_again = any(later.step < earlier.step for earlier, later in itertools.pairwise(record.reports))
    return begins_again or len(_folds(record)) > 1 or is_mean_of(_as_rounded(returned.metrics[metric]), values)


def series_of_folds(record: TrialRecord, objective: Objective) -> SeriesOffer | None:
    """Return the ways to score a trial whose reports name several folds, or None if they do not."""
    metric = objective.metric
    reports_by_fold = _folds(record)
    if len(reports_by_fold) < 2:
        return None
    scores = []
    for reports in reports_by_fold.values():
        values = [report.metrics[metric] for report in reports if metric in report.metrics] or [math.nan]
        scores.append(values[-1] if objective.at == "last" else min(values, key=lambda value: objective.sign * value))
    mean = sum(scores) / len(scores)
    curves = {
        MEAN: [(1, {metric: mean})],
        ALL: [(report.step, report.metrics) for report in record.reports],
    }
    rows = []
    lines = []
    for name, curve in curves.items():
        last = curve[-1][1].get(metric, math.nan)
        rows.append(SeriesRow(name=name, count=len(curve), last=f"{last:.6g}", sample="", reason="", is_stored=True))
        lines += [to_json([metric, name, step, encode_metrics(metrics)]) + "\n" for step, metrics in curve]
    choice = SeriesChoice(counted=ALL, evident="", has_ended=True, series=rows)
    return SeriesOffer(choice=choice, stored_values="".join(lines).encode(), mean=mean)


def _folds(record: TrialRecord) -> dict[float, list[Report]]:
    by_fold: dict[float, list[Report]] = {}
    for report in record.reports:
        if FOLD in report.metrics:
            by_fold.setdefault(report.metrics[FOLD], []).append(report)
    return by_fold


def ends_with_mean_of_folds(record: TrialRecord, others: Iterable[TrialRecord], metric: str) -> bool:
    """Tell whether a whole trial's last report is the mean of its earlier ones, or the only one that names no fold.

    A learning curve may end at its mean by chance. It is taken to have, if another whole trial does not end so.
    """
    if len(_folds(record)) > 1 and FOLD not in record.reports[-1].metrics:
        return True
    if not _shows_a_mean(record, metric):
        return False
    return all(_shows_a_mean(other, metric) is not False for other in others)


def _shows_a_mean(record: TrialRecord, metric: str) -> bool | None:
    """Tell whether a trial ends with its mean, or return None if its reports cannot show that."""
    if record.state != "completed" or record.series or not FEWEST_FOLDS < len(record.reports) <= MOST_FOLDS + 1:
        return None
    values = _values(record, metric)
    if not values:
        return None
    counts_epochs = any("epoch" in report.metrics for report in record.reports)
    return not counts_epochs and ends_with_its_mean(values)


def _values(record: TrialRecord, metric: str) -> list[Value]:
    return [Value(report.metrics[metric]) for report in record.reports if metric in report.metrics]


def _as_rounded(number: float) -> Value:
    """Return a number that the function may have rounded, if it has few digits and yet more than a tidy value has."""
    text = repr(number)
    return Value(number, text if len(text.partition(".")[2]) >= 3 else "")
