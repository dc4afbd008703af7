"""Describes a fix that changed a recipe's results, and what can show whether it affects a stored trial."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord


class Evidence(NamedTuple):
    """The sources beside a trial's record that can show whether a fix affects it. Each is read only on demand."""

    objectives: Sequence[Objective]
    output: Callable[[], str]  # what rank 0 printed
    code: Callable[[], str]  # its script or function, and the local modules that it imported, as they are now
    file: Callable[[str], str | None]  # the path of the input under a key, if that still holds what the trial read


def _always(record: TrialRecord) -> bool:
    return True


def has_trained(record: TrialRecord) -> bool:
    """Tell whether a trial has got as far as a step or a report."""
    return bool(record.reports or record.step)


class Correction(NamedTuple):
    """The fix that raised a recipe's revision by one. Earlier trials that it affects are stale."""

    summary: str  # continues the sentence "they ran before a fix: ..."
    affects: Callable[[TrialRecord], bool] = _always  # the first test, which needs only the trial's record
    shown_by: Callable[[TrialRecord, Evidence], bool] | None = None  # a further test, where the record cannot tell

    def applies_to(self, record: TrialRecord, evidence: Evidence) -> bool:
        """Tell whether this fix would have changed the trial's result."""
        return self.affects(record) and (self.shown_by is None or self.shown_by(record, evidence))
