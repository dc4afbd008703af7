"""Finds the stored weights that go with one of a trial's reports."""

from dataclasses import dataclass

from orchestrator.core.records import Report
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.search.kept_weights import chosen_weights, stored_weights


@dataclass(kw_only=True)
class Weights:
    """A checkpoint whose files are all in the store, with the trial and the report that it belongs to."""

    outcome: SweepOutcome
    record: TrialRecord
    report: Report

    @classmethod
    def of(cls, outcome: SweepOutcome, record: TrialRecord, report: Report) -> "Weights | None":
        """Return the weights of a report, or None if it had none, or if they are gone, empty or damaged."""
        checkpoint = record.checkpoints.get(report.weights or "")
        if checkpoint is None:
            return None
        weights = cls(outcome=outcome, record=record, report=report)
        if not outcome.store.files.list(weights.folder) or outcome.store.checkpoint_damage(checkpoint):
            return None
        return weights

    @property
    def folder(self) -> str:
        """The checkpoint's folder, relative to the store."""
        return self.outcome.store.checkpoint(self.record.id, self.report.weights or "")

    @property
    def step(self) -> int | None:
        """The step at which the weights were saved, or None if that is unknown. It may not be the report's step."""
        return self.record.weights_step(self.report, self.outcome.recipe.saves_unasked)


def scoring_weights(outcome: SweepOutcome, record: TrialRecord, report: Report) -> Weights | None:
    """Return the weights of a trial's scoring report, or None if they are not stored.

    A written `objective.at` may choose a report that the program saved none for. The best that it did save stand in.
    """
    if report.unsaved:
        chosen = chosen_weights(record, stored_weights(record), "best", outcome.objectives)
        report = next((other for other in record.reports if other.weights in chosen and not other.unsaved), report)
    return Weights.of(outcome, record, report)
