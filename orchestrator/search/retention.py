"""Decides which checkpoints are worth writing, and which can be deleted.

A "fork point" is a checkpoint that other trials may start from, since their first steps are the same.
"""

from collections.abc import Iterable, Iterator

from orchestrator.core.records import Report
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, report_losses
from orchestrator.core.scoring.ranking import Ranking, rank
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.planner import Planner


class Retention:
    """Applies `checkpoints.save` and `checkpoints.keep`.

    It ranks only the trials that still hold checkpoints, so its cost does not grow with the sweep.

    Attributes:
        holders: The trials that may still hold checkpoints, by id.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._objectives = planner.objectives
        self._options = planner.settings.checkpoints
        self._replicates = planner.spec.replicates
        self.holders: dict[str, Candidate] = {}
        # Weights with a greater loss than either cutoff could never be among those that are kept. None is no cutoff.
        self._cutoff_of_ended: Losses | None = None
        self._cutoff_with_paused: Losses | None = None

    def wants_weights(self, record: TrialRecord, report: Report, more_to_come: bool) -> bool:
        """Tell whether the weights of a report that is about to be recorded are worth writing.

        `more_to_come` is true only when it is certain that the trial will report again.
        """
        options = self._options
        if options.save == "none" or options.keep == 0 or not report_losses(report, self._objectives):
            return False
        if options.save == "all":
            return True
        if options.save == "last" or self._objectives[0].at == "last":
            return not more_to_come

        curve = LearningCurve.of(record, self._objectives)
        point = curve.preview(report)
        if point is None:
            return False
        for cutoff in (self._cutoff_of_ended, self._cutoff_with_paused):
            if cutoff and point.losses > cutoff:
                return False
        return curve.best is None or point < curve.best

    def weights(self, record: TrialRecord, count: int | None) -> set[str]:
        """Return the names of the checkpoints whose weights `checkpoints.save` asks for.

        Only the trial's first `count` reports are considered, or all of them if that is None.
        """
        names = _checkpoints_with_reports(record, count)
        if self._options.save == "best":
            # The objective may have been changed or mistyped since these were saved. So that the trial does not lose
            # all its weights then, take the best checkpoint that exists, or the last one if none has a score.
            curve_points = LearningCurve.of(record, self._objectives).by_checkpoint
            scored_names = [name for name in names if name in curve_points]
            if scored_names:
                return {min(scored_names, key=lambda name: curve_points[name])}
        if self._options.save in ("best", "last"):
            return set(names[-1:])
        return set(names)

    def surplus(self, changed: Iterable[Candidate]) -> Iterator[tuple[TrialRecord, str]]:
        """Yield the trial and the name of each checkpoint that can go, now that these trials have saved or changed.

        The caller deletes them. Going through the result also updates `holders`, and the cutoffs for `wants_weights`.
        """
        for trial in changed:
            if trial.record.checkpoints:
                self.holders[trial.record.id] = trial
        holders = list(self.holders.values())
        if self._options.keep == "all" and not self._planner.pauses:
            kept_ids = set(self.holders)
            # Only a fork point can become surplus without a change in its own trial, so the rest need no second look.
            self.holders = {trial.record.id: trial for trial in holders if self._planner.sharing.held(trial.record)}
        else:
            kept_ids = self._ids_to_keep([trial for trial in holders if _has_ended(trial)])
            self._cutoff_with_paused = self._find_cutoff_with_paused(holders)

        for trial in holders:
            record = trial.record
            keeps_weights = record.id in kept_ids or not _has_ended(trial)
            needed = self._needed_by_itself(trial, keeps_weights) | self._needed_by_others(trial)
            for name in list(record.checkpoints):
                if name not in needed:
                    yield record, name
            if not needed:
                self.holders.pop(record.id, None)

    def _needed_by_itself(self, trial: Candidate, keeps_weights: bool) -> set[str]:
        """Return the checkpoints that hold a trial's result, or that it may yet continue from.

        `keeps_weights` is false for an ended trial that `checkpoints.keep` leaves out, whose result need not stay.
        """
        record = trial.record
        needed = self.weights(record, None) if keeps_weights else set()
        resume_point = record.resume_point
        if not resume_point:
            return needed
        # A trial that a limit has ended goes on if that limit is raised.
        may_continue = not _has_ended(trial) or record.reason in ("trial_time", "budget")
        if may_continue:
            # Resuming discards the reports after the resume point, so the best one up to that point is needed too.
            needed |= {resume_point.name, *self.weights(record, resume_point.reports)}
        if keeps_weights and record.state == "completed" and trial.spec.recipe.stops_early(trial.spec.config):
            needed.add(resume_point.name)  # a later run may continue past its `train.hard_stop`
        return needed

    def _needed_by_others(self, trial: Candidate) -> set[str]:
        """Return the trial's checkpoints that other trials may start from, under PBT or to share steps."""
        needed = set(self._planner.scheduler(trial).held(trial))
        for fork_point in self._planner.sharing.held(trial.record):
            # A trial that starts from the fork point takes over the reports before it, and one may be its best.
            needed |= {fork_point.name, *self.weights(trial.record, fork_point.reports)}
        return needed

    def _ids_to_keep(self, ended: list[Candidate]) -> set[str]:
        """Return the ids of the ended trials that keep their weights, and update the cutoff that they set.

        These are the best `checkpoints.keep`, the Pareto front, and those whose rank waits for repeats. While no ended
        trial has a score, all keep their weights.
        """
        keep = self._options.keep
        if keep == 0:
            return set()
        if keep == "all" or not any(score_trial(trial.record, self._objectives).losses for trial in ended):
            return {trial.record.id for trial in ended}

        ids_with_weights = {trial.record.id for trial in ended if self.weights(trial.record, None)}
        ranking = self._rank(ended)
        best = [scored for scored in ranking.order if scored.trial.id in ids_with_weights][:keep]
        ranks_by_one_loss = not self._replicates and len(self._objectives) == 1
        if ranks_by_one_loss and len(best) == keep and best[-1].is_comparable_to_full_runs:
            self._cutoff_of_ended = best[-1].losses
        kept = [*best, *ranking.pareto, *self._undecided_replicates(ranking, keep)]
        return {scored.trial.id for scored in kept}

    def _rank(self, trials: list[Candidate]) -> Ranking:
        """Rank these trials, together with the other replicates of their configurations."""
        if self._replicates:
            trials = [member for trial in trials for member in self._planner.groups[trial.spec.group]]
        records = {trial.record.id: trial.record for trial in trials}
        return rank(records.values(), self._objectives, self._replicates)

    def _undecided_replicates(self, ranking: Ranking, keep: int) -> list[ScoredTrial]:
        """Return the best trials of each configuration that may yet lead, since its repeats are still to come."""
        awaited_finalists = self._planner.replicate_schedule.awaited_finalists
        incomplete = [group for group in ranking.groups if not group.is_complete]
        undecided = []
        for position, group in enumerate(incomplete):
            has_unfinished_trial = any(member.trial.state not in (*ENDED, "failed") for member in group.members)
            may_become_finalist = position < awaited_finalists
            if has_unfinished_trial or may_become_finalist:
                undecided.extend(group.members[:keep])
        return undecided

    def _find_cutoff_with_paused(self, holders: list[Candidate]) -> Losses | None:
        """Return the loss above which new weights are not worth writing, or None if no such loss is known.

        This is only for the `auto` scheduler. It pauses most trials instead of ending them, so the cutoff that ended
        trials set would come too late. Here a trial that has not ended counts too, if its best weights are stored and
        more training cannot make its score worse. Such a trial could still diverge and drop out of the ranking, so
        the cutoff leaves one place to spare: with `checkpoints.keep: 3`, it is the fourth best loss.

        Args:
            holders: The trials that may still hold checkpoints, whether or not they have ended.
        """
        keep = self._options.keep
        is_auto_scheduler = self._planner.settings.scheduler.kind.proposes  # no other kind proposes points
        if self._replicates or not isinstance(keep, int) or not is_auto_scheduler:
            return None
        stored_losses = []
        for trial in holders:
            scored = score_trial(trial.record, self._objectives)
            has_weights = scored.report is not None and scored.report.weights in trial.record.checkpoints
            if scored.losses and scored.is_comparable_to_full_runs and has_weights:
                stored_losses.append(scored.losses)
        return sorted(stored_losses)[keep] if len(stored_losses) > keep else None


def _has_ended(trial: Candidate) -> bool:
    """Tell whether the trial has ended, and has not been reopened."""
    return trial.record.state in ENDED and not trial.active


def _checkpoints_with_reports(record: TrialRecord, count: int | None) -> list[str]:
    """Return the checkpoints that hold the weights of one of the first `count` reports, in the reports' order."""
    last = len(record.reports) if count is None else min(count, len(record.reports))
    names = [
        name
        for name, checkpoint in record.checkpoints.items()
        if 0 < checkpoint.reports <= last and record.reports[checkpoint.reports - 1].weights == name
    ]
    return sorted(names, key=lambda name: record.checkpoints[name].reports)
