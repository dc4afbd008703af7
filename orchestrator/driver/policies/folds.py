"""Notices that a function's own reports are folds, of which its last value is the mean.

The sweep is then scored by its trials' last values, so that the luckiest fold cannot win.
"""

from collections.abc import Iterable

from orchestrator.core.records import Report
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.capture.candidates import FEWEST_FOLDS, MOST_FOLDS, ends_with_its_mean
from orchestrator.recipes.capture.summary import Value, is_mean_of


def returns_mean_of_folds(record: TrialRecord, returned: Report, metric: str) -> bool:
    """Tell whether a function has returned the mean of its reports, and not one of them."""
    folds = _values(record, metric)
    if metric not in returned.metrics or len(set(folds)) < 2:
        return False
    return is_mean_of(_as_rounded(returned.metrics[metric]), folds)


def ends_with_mean_of_folds(record: TrialRecord, others: Iterable[TrialRecord], metric: str) -> bool:
    """Tell whether a whole trial's last report is the mean of its earlier ones.

    A learning curve may end at its mean by chance. It is taken to have, if another whole trial does not end so.
    """
    if record.scored_at_last or not _shows_a_mean(record, metric):
        return False
    return all(_shows_a_mean(other, metric) is not False for other in others)


def _shows_a_mean(record: TrialRecord, metric: str) -> bool | None:
    """Tell whether a trial ends with its mean, or return None if its reports cannot show that."""
    if record.state != "completed" or record.series or not FEWEST_FOLDS < len(record.reports) <= MOST_FOLDS + 1:
        return None
    values = _values(record, metric)
    if len(set(values)) < 2:
        return None
    counts_epochs = any("epoch" in report.metrics for report in record.reports)
    return not counts_epochs and ends_with_its_mean(values)


def _values(record: TrialRecord, metric: str) -> list[Value]:
    return [Value(report.metrics[metric]) for report in record.reports if metric in report.metrics]


def _as_rounded(number: float) -> Value:
    """Return a number that the function may have rounded, if it has few digits and yet more than a tidy value has."""
    text = repr(number)
    return Value(number, text if len(text.partition(".")[2]) >= 3 else "")
