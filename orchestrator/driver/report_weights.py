"""Records which of an attempt's reports its program has saved weights for, which decides the trial's score."""

from collections.abc import Sequence

from orchestrator.core.messages import FinalSave, Reported
from orchestrator.core.records import Checkpoint, FinalWeights, Record, Report, Unsaved
from orchestrator.core.scoring.curve import CurvePoint, LearningCurve
from orchestrator.core.scoring.objective import Objective, reported_objectives
from orchestrator.core.trial_record import TrialRecord


class ReportWeights:
    """Follows one attempt of the user's own code. Its methods return the records that the caller must emit.

    Attributes:
        final_save: What the program has saved at its end, once it has.
        final_checkpoint: The stored copy of that. It enters the ledger only with the report that it belongs to.
    """

    def __init__(self, trial: TrialRecord, is_resumed: bool) -> None:
        self.final_save: FinalSave | None = None
        self.final_checkpoint: Checkpoint | None = None
        self._trial = trial
        # A checkpoint to resume from may be of a heartbeat, and so says nothing of the reports.
        self._has_offered = is_resumed and any(report.weights or report.unsaved for report in trial.reports)
        self._before_first_offer: list[int] = []  # the places of the reports so far, while none has offered weights
        self._has_returned = False  # the last report is a function's return value
        self._has_repeated = False
        self._best_with_new_weights: CurvePoint | None = None

    def forget_reports(self) -> None:
        """Begin anew, since the trial's reports have been taken back."""
        self._has_offered = False
        self._before_first_offer = []
        self._best_with_new_weights = None

    def note_offer(self, message: Reported, report: Report, objectives: Sequence[Objective]) -> list[Record]:
        """Mark a function's report as unsaved if it offers no weights, although others do.

        `report` is about to be recorded. At the first offer, the result marks the reports before it.
        """
        if message.inherited:  # the parent's marks come with it
            return []
        if message.returned:  # a return value has no way to offer any
            self._has_returned = True
            needs_weights = self._has_offered and not reported_objectives(objectives)  # they are what is scored
            report.unsaved = needs_weights or any(earlier.unsaved for earlier in self._trial.reports)
            return []
        if not report.weights:
            report.unsaved = self._has_offered
            if not self._has_offered:
                self._before_first_offer.append(len(self._trial.reports))
            return []
        earlier_places = self._before_first_offer
        self._before_first_offer = []
        self._has_offered = True
        return [Unsaved(id=report.id, reports=earlier_places)] if earlier_places else []

    def may_give_score(self, message: Reported, report: Report, objectives: Sequence[Objective]) -> bool:
        """Tell whether a script's report could give the score once better ones turn out to have no weights.

        Which ones have none is certain only at the attempt's end. Until then `held` names the weights to keep for that.
        """
        if message.repeats_weights or not report.weights:
            self._has_repeated = True
            return False
        point = LearningCurve.of(self._trial, objectives).preview(report)
        if point is None or (self._best_with_new_weights and self._best_with_new_weights < point):
            return False
        self._best_with_new_weights = point
        return self._has_repeated

    @property
    def held(self) -> str | None:
        """The checkpoint of the best report at which the script had new weights, if there is one."""
        return self._best_with_new_weights.report.weights if self._best_with_new_weights else None

    def on_completion(self, objectives: Sequence[Objective]) -> list[Record]:
        """Return the records that give what the program saved at its end to the report that it belongs to."""
        trial = self._trial
        final_save = self.final_save
        owner = _owner_of(final_save, trial, objectives, self._has_returned) if final_save else None
        if final_save is None or owner is None:
            return []
        records: list[Record] = []
        others = [place for place in range(len(trial.reports)) if place != owner]
        if final_save.is_only_save and others:
            records.append(Unsaved(id=trial.id, reports=others))
        records.append(FinalWeights(id=trial.id, report=owner, name=final_save.name))
        if self.final_checkpoint:
            self.final_checkpoint.step = trial.reports[owner].step
            self.final_checkpoint.reports = owner + 1
            records.append(self.final_checkpoint)
            self.final_checkpoint = None
        return records


def _owner_of(
    final_save: FinalSave, trial: TrialRecord, objectives: Sequence[Objective], has_returned: bool
) -> int | None:
    """Return the place of the report whose weights a program has saved at its end, or None if it has no score.

    That is the last, unless the program has gone back to its best state. A program that says that it is scored by its
    last value has evaluated what it saved.
    """
    if not reported_objectives(objectives):
        return len(trial.reports) - 1 if trial.reports else None
    unsmoothed = [objective.model_copy(update={"smooth": 1}) for objective in objectives]
    curve = LearningCurve(unsmoothed, trial.reports, rule="best")
    if curve.best is None:
        return None
    last = curve.points[-1]
    repeats_best = last.losses == curve.best.losses and last is not curve.best
    if trial.scored_at_last or (repeats_best and objectives[0].at == "last"):
        owner = last
    elif final_save.is_best_state:
        owner = curve.best
    elif repeats_best and has_returned and final_save.is_last_state:  # it returns a best value that it has not kept
        owner = curve.points[-2]
    else:
        owner = last
    return next(place for place, report in enumerate(trial.reports) if report is owner.report)
