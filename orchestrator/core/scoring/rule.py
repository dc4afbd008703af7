"""Decides which of a trial's reports gives its score, so that the score is that of weights which exist or existed.

A written `objective.at` is obeyed. Without one, the score is the best among the reports that the program saved weights
for, or among all if it saved none. If the program keeps only its last weights, all trials of the sweep are scored by
their last value, also those that were stopped before they could show that.
"""

from collections.abc import Collection, Sequence
from typing import Literal

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord

Rule = Literal["best", "best saved", "last", "last saved"]
BY_POSITION = ("last", "last saved")  # the rules that go by no value


def rule_for(trial: TrialRecord, objectives: Sequence[Objective]) -> Rule:
    """Return the rule that picks the trial's scoring report."""
    first = next((objective for objective in objectives if not objective.is_evaluated), None)
    if first is None:  # evaluations give the score, and they get the last weights
        return "last saved"
    if first.is_at_written:
        return first.at
    return "last" if trial.sweep_scores_last else "best saved"


class LastValueEvidence:
    """Collects what a sweep's trials have shown about whether their program is to be scored by its last value."""

    def __init__(self) -> None:
        self._declared: set[str] = set()  # the trials that have said so
        self._saved_only_last: set[str] = set()
        self._saved_earlier: set[str] = set()  # the trials that saved for some reports only, and not just the last

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._declared or trial_id in self._saved_only_last or trial_id in self._saved_earlier

    def note(self, trial: TrialRecord) -> None:
        """Take in what a trial shows now, in place of what it has shown before."""
        for trial_ids in (self._declared, self._saved_only_last, self._saved_earlier):
            trial_ids.discard(trial.id)
        if trial.scored_at_last:
            self._declared.add(trial.id)
        if trial.ledger_status.state != "completed":
            return
        saved = [index for index, report in enumerate(trial.reports) if not report.unsaved]
        if len(saved) in (0, len(trial.reports)):
            return
        if saved == [len(trial.reports) - 1]:
            self._saved_only_last.add(trial.id)
        else:
            self._saved_earlier.add(trial.id)

    def holds_among(self, member_ids: Collection[str]) -> bool:
        """Tell whether these trials are to be scored by their last value.

        A program that saves every tenth epoch saves only at the end of a trial of ten, so other trials can refute that.
        """

        def has_member(trial_ids: set[str]) -> bool:
            return any(trial_id in member_ids for trial_id in trial_ids)

        if has_member(self._declared):
            return True
        return has_member(self._saved_only_last) and not has_member(self._saved_earlier)
