"""Records what decides the score of the user's own code: which series counts, and which reports have weights."""

import dataclasses
from collections.abc import Iterable, Iterator

from orchestrator.core.messages import FinalSave, Reported
from orchestrator.core.records import Checkpoint, Report, ScoredAtLast, SeriesRead, Unsaved
from orchestrator.core.scoring.objective import reported_objectives
from orchestrator.core.series import SERIES_FILE
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver import series_choices
from orchestrator.driver.policies import folds
from orchestrator.driver.report_weights import ReportWeights
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention
from orchestrator.store.journal import Journal


class ScoreKeeper:
    """Follows the running attempts for the coordinator, and tells the search when trials' scores change."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._weights: dict[str, ReportWeights] = {}  # of each running attempt, by its uid
        self._scores_last = journal.history.scores_last

    def use_planner(self, planner: Planner, retention: Retention) -> None:
        """Work for this planner from now on. Call this before any other method, and after each update."""
        self._planner = planner
        self._retention = retention
        self._objectives = planner.objectives
        self._series = series_choices.KnownSeries(self._journal, planner.objectives)
        self._series.recall(self._records())

    def _records(self) -> Iterator[TrialRecord]:
        return (trial.record for trial in self._planner.trials.values())

    def begin(self, attempt: Attempt) -> dict[str, object]:
        """Follow an attempt that starts. Return what its program's profile is to say of the series."""
        self._weights[attempt.uid] = ReportWeights(attempt.trial.record, is_resumed=attempt.source is not None)
        return {"series": self._series.profile_of(attempt.trial.record)}

    def handle(self, attempt: Attempt, message: Unsaved | FinalSave | ScoredAtLast | SeriesRead) -> None:
        """Take in one of an attempt's messages about its score."""
        if isinstance(message, FinalSave):
            self._weights[attempt.uid].final_save = message
        elif isinstance(message, Unsaved):
            recorded = [place for place in message.reports if place < len(attempt.trial.record.reports)]
            self._journal.emit(dataclasses.replace(message, reports=recorded))
        else:
            self._journal.emit(message)
            self._follow_scoring_rule()

    def holds_back(self, attempt: Attempt, checkpoint: Checkpoint) -> bool:
        """Keep a whole checkpoint until the attempt's end if it is the program's final save, and tell whether it is."""
        weights = self._weights[attempt.uid]
        if not weights.final_save or weights.final_save.name != checkpoint.name:
            return False
        weights.final_checkpoint = checkpoint
        return True

    def forget_reports(self, attempt: Attempt) -> None:
        """Take note that an attempt's reports have been taken back."""
        self._weights[attempt.uid].forget_reports()

    def note_returned(self, attempt: Attempt, returned: Report) -> None:
        """Take in what a function has returned, before that is recorded as its last report."""
        reported = reported_objectives(self._objectives)
        if reported and folds.is_result_of_folds(attempt.trial.record, returned, reported[0].metric):
            self.handle(attempt, ScoredAtLast(id=attempt.id))

    def wants_weights(self, attempt: Attempt, message: Reported, report: Report) -> bool:
        """Note whether a report that is about to be recorded has weights, and tell whether they are worth writing."""
        recipe = attempt.spec.recipe
        weights = self._weights[attempt.uid]
        may_give_score = False
        if recipe.saves_unasked:
            checkpoints = self._planner.settings.checkpoints
            keeps_best = checkpoints.save == "best" and self._planner.spec.saves_weights
            may_give_score = keeps_best and weights.may_give_score(message, report, self._objectives)
            attempt.held_weights = weights.held
        elif not recipe.saves_on_request:
            for record in weights.note_offer(message, report, self._objectives):
                self._journal.emit(record)
        if not report.weights:
            return False
        more_to_come = recipe.knows_run_length and not attempt.ending and not message.last
        return may_give_score or self._retention.wants_weights(attempt.trial.record, report, more_to_come)

    def record_final_weights(self, attempt: Attempt, has_completed: bool) -> None:
        """Give what an attempt's program has saved at its end to a report, or delete it if there is none for it."""
        weights = self._weights.pop(attempt.uid)
        if has_completed:
            for record in weights.on_completion(self._objectives):
                self._journal.emit(record)
        if weights.final_checkpoint:
            self._journal.discard(attempt.id, weights.final_checkpoint.name)

    def note_end(self, attempt: Attempt) -> None:
        """Apply to the sweep what an attempt has shown, once its trial's new state is recorded."""
        record = attempt.trial.record
        if record.series:
            outranked = self._series.take_in(record, self._records())
            if any(other is not record for other in outranked):
                self._rescore()
        elif attempt.spec.recipe.takes_params and record.state == "completed":
            self._look_for_folds(record)
        self._follow_scoring_rule()

    def _look_for_folds(self, record: TrialRecord) -> None:
        """Score a function's own reports by their mean if they are folds, or offer that if it has given none."""
        reported = reported_objectives(self._objectives)
        if record.scored_at_last or not reported:
            return
        objective = reported[0]
        if folds.ends_with_mean_of_folds(record, self._records(), objective.metric):
            self._journal.emit(ScoredAtLast(id=record.id))
            return
        offer = folds.series_of_folds(record, objective) if len(reported) == 1 else None
        if offer:
            store = self._journal.store
            store.files.write(store.trial_folder(record.id, SERIES_FILE), offer.stored_values)
            self._journal.emit(SeriesRead(id=record.id, choices={objective.metric: offer.choice}))
            series_choices.read_again(self._journal, [record], self._objectives)
            if objective.series == folds.MEAN:  # a trial that is stopped among its folds cannot win
                self._journal.emit(ScoredAtLast(id=record.id))

    def reason_to_stop(self, ended: Iterable[TrialRecord] | None = None) -> str | None:
        """Return why the user must pick a series, as these trials show or else as any trial does."""
        return series_choices.reason_to_stop(ended or self._records(), self._records, self._objectives)

    def _follow_scoring_rule(self) -> None:
        """Have the search look at all trials anew if the last value has become their score, or has ceased to be."""
        scores_last = self._journal.history.scores_last
        if scores_last != self._scores_last and not self._objectives[0].is_at_written:
            self._scores_last = scores_last
            self._rescore()

    def _rescore(self) -> None:
        self._planner.rescore()
        self._retention.forget_cutoffs()
