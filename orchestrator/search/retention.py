"""Decides which checkpoints are worth writing, and which can be deleted.

A "fork point" is a checkpoint that other trials may start from, since their first steps are the same.
"""

from collections.abc import Collection, Iterable
from typing import Literal

from orchestrator.core.records import Report
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, is_decided_at_end, report_losses
from orchestrator.core.scoring.ranking import Ranking, rank
from orchestrator.core.scoring.rule import BY_POSITION, rule_for
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.kept_weights import best_with_weights, chosen_weights, may_continue_past_limit, stored_weights
from orchestrator.search.planner import Planner

TRIALS_PER_EVENT = 16  # on average, one event pays for looking at so many trials that it has not changed
CheckpointKey = tuple[str, str]  # the id of a trial, and the name of one of its checkpoints


class _Pace:
    """Spaces out passes over a set of trials, so that their cost for each event does not grow with the set.

    A set of up to TRIALS_PER_EVENT trials gets a pass at every event. A larger one gets them less often, so surplus
    checkpoints stay a little longer: about one for every TRIALS_PER_EVENT trials in the set.
    """

    def __init__(self) -> None:
        self._allowance = 0

    def allows(self, trial_count: int) -> bool:
        """Count an event, and tell whether a pass over so many trials is due."""
        self._allowance += TRIALS_PER_EVENT
        if self._allowance < trial_count:
            return False
        self._allowance = 0
        return True


class Retention:
    """Applies `checkpoints.save` and `checkpoints.keep`, at a cost for each event that does not grow with the sweep.

    A checkpoint becomes surplus when its own trial changes, when better trials end, or when other trials no longer need
    it. So beside the trials that have changed, only the "contenders" and the "lenders" are looked at again. Contenders
    are the ended trials that have not lost their place among the best, and lenders keep a checkpoint only for others.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._objectives = planner.objectives
        self._options = planner.settings.checkpoints
        self._replicates = planner.spec.replicates
        # Whether weights can be ruled out by the loss in their report, and by that of any better trial.
        self._has_cutoffs = not is_decided_at_end(self._objectives) and not self._replicates.grid.compares_cells
        self._contenders: dict[str, Candidate] = {}
        self._lenders: dict[str, Candidate] = {}
        self._ranking_pace = _Pace()
        self._lending_pace = _Pace()
        self._leading_losses: dict[str, Losses] = {}  # of the best trials whose weights are stored, ended or not
        # Weights with a greater loss than either cutoff could never be among those that are kept. None is no cutoff.
        self._cutoff_of_ended: Losses | None = None
        self._cutoff_with_paused: Losses | None = None

    @property
    def _keep(self) -> int | Literal["all"]:
        """How many of the best trials keep their weights now, which includes those that are to be evaluated."""
        keep = self._options.keep
        if keep == "all" or (keep == 0 and self._planner.evaluations.is_finished):
            return keep
        return max([keep, *self._planner.spec.evaluations.values()])

    def forget_cutoffs(self) -> None:
        """Drop what earlier scores have ruled out, since the trials are now scored by another rule."""
        self._leading_losses = {}
        self._cutoff_of_ended = None
        self._cutoff_with_paused = None

    def wants_weights(self, record: TrialRecord, report: Report, more_to_come: bool) -> bool:
        """Tell whether the weights of a report that is about to be recorded are worth writing.

        `more_to_come` is true only when it is certain that the trial will report again.
        """
        options = self._options
        if not self._planner.spec.saves_weights or not report_losses(report, self._objectives):
            return False
        if options.save == "all":
            return True
        if options.save == "last" or rule_for(record, self._objectives) in BY_POSITION:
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
        return chosen_weights(record, stored_weights(record, count), self._options.save, self._objectives)

    def surplus(self, changed: Iterable[Candidate], in_use: Collection[CheckpointKey]) -> list[CheckpointKey]:
        """Return the checkpoints that can go, now that these trials have saved or changed. The caller deletes them.

        `in_use` are the checkpoints from which other trials' running attempts have started. Once every trial has been
        given as changed, the result is complete. Otherwise some may come with a later call.
        """
        to_review = {trial.record.id: trial for trial in changed}
        has_rank_changed = False
        for trial in to_review.values():
            self._contenders.pop(trial.record.id, None)
            if _has_ended(trial) and trial.record.checkpoints:
                self._contenders[trial.record.id] = trial
            has_rank_changed |= not trial.active
            self._update_cutoff_with_paused(trial)

        # A pass is also due if it costs no more than the changed trials do anyway.
        changed_count = len(to_review)
        if has_rank_changed and self._ranking_pace.allows(len(self._contenders) - changed_count):
            to_review |= self._remove_outranked()
        if self._lending_pace.allows(len(self._lenders) - changed_count):
            to_review |= self._lenders
        return [key for trial in to_review.values() for key in self._surplus_of(trial, in_use)]

    def _remove_outranked(self) -> dict[str, Candidate]:
        """Take out the contenders that `checkpoints.keep` leaves out, and return them by id."""
        keep = self._keep
        if keep == "all":
            return {}
        kept_ids = self._ids_to_keep(list(self._contenders.values()), keep)
        outranked_ids = [trial_id for trial_id in self._contenders if trial_id not in kept_ids]
        return {trial_id: self._contenders.pop(trial_id) for trial_id in outranked_ids}

    def _surplus_of(self, trial: Candidate, in_use: Collection[CheckpointKey]) -> list[CheckpointKey]:
        """Return the checkpoints of one trial that nothing needs, and note whether it is a lender."""
        record = trial.record
        self._lenders.pop(record.id, None)
        if not record.checkpoints:
            return []
        awaits_another_try = any(result["error"] for result in record.evaluations.values())
        keeps_weights = record.id in self._contenders or not _has_ended(trial) or awaits_another_try
        needed = self._needed_by_itself(trial, keeps_weights)
        others = [name for name in record.checkpoints if name not in needed]
        if not others:
            return []
        lent = self._needed_by_others(trial)
        surplus = [(record.id, name) for name in others if name not in lent and (record.id, name) not in in_use]
        if len(surplus) < len(others):
            self._lenders[record.id] = trial
        return surplus

    def _needed_by_itself(self, trial: Candidate, keeps_weights: bool) -> set[str]:
        """Return the checkpoints that hold a trial's result, or that it may yet continue from.

        `keeps_weights` is false for an ended trial that `checkpoints.keep` leaves out, whose result need not stay.
        """
        record = trial.record
        needed = self.weights(record, None) if keeps_weights else set()
        resume_point = record.resume_point
        if not resume_point:
            return needed
        if not _has_ended(trial) or may_continue_past_limit(record):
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

    def _ids_to_keep(self, ended: list[Candidate], keep: int) -> set[str]:
        """Return the ids of the ended trials that keep their weights, and update the cutoff that they set.

        These are the best `checkpoints.keep`, the Pareto front, and those whose rank waits for repeats. While no ended
        trial has a score, all keep their weights.
        """
        if keep == 0:
            return set()
        ended_ids = {trial.record.id for trial in ended}
        if not any(score_trial(trial.record, self._objectives).losses for trial in ended):
            return ended_ids

        ranking = self._rank(ended)
        # A lucky first seed must not take the place of a configuration that may win once all repeats are in.
        undecided = self._undecided_configurations(ranking)
        undecided_ids = {member.trial.id for group in undecided for member in group.members}
        best = best_with_weights(ranking, ended_ids - undecided_ids, keep, self._replicates.grid)
        ranks_by_one_loss = self._has_cutoffs and not self._replicates and len(self._objectives) == 1
        if ranks_by_one_loss and len(best) == keep and best[-1].is_comparable_to_full_runs:
            self._cutoff_of_ended = best[-1].losses
        kept = [*best, *ranking.pareto, *(member for group in undecided for member in group.members[:keep])]
        return {scored.trial.id for scored in kept}

    def _rank(self, trials: list[Candidate]) -> Ranking:
        """Rank these trials, together with the other replicates of their configurations, and with the finalists."""
        if self._replicates:
            groups = {trial.spec.group for trial in trials} | self._planner.replicate_schedule.finalist_groups
            trials = [member for group in sorted(groups) for member in self._planner.groups[group]]
        records = {trial.record.id: trial.record for trial in trials}
        return rank(records.values(), self._objectives, self._replicates)

    def _undecided_configurations(self, ranking: Ranking) -> list[ScoredConfiguration]:
        """Return the configurations whose rank is not final, since their repeats are still to come."""
        if self._planner.has_ended_on_target:
            return []
        schedule = self._planner.replicate_schedule
        undecided = []
        for block in ranking.within_blocks:
            incomplete = [group for group in block.groups if schedule.is_racing or not group.is_complete]
            for position, group in enumerate(incomplete):
                has_unfinished_trial = any(self._is_unfinished(member.trial) for member in group.members)
                may_become_finalist = position < schedule.awaited_finalists
                is_in_race = schedule.is_racing and group.members[0].trial.group in block.owed
                if has_unfinished_trial or may_become_finalist or is_in_race:
                    undecided.append(group)
        return undecided

    def _is_unfinished(self, record: TrialRecord) -> bool:
        return record.state not in (*ENDED, "failed") or self._planner.trials[record.id].active

    def _update_cutoff_with_paused(self, trial: Candidate) -> None:
        """Take a changed trial into the loss above which new weights are not worth writing.

        This is only for the `auto` scheduler. It pauses most trials instead of ending them, so the cutoff that ended
        trials set would come too late. Here a trial that has not ended counts too, if its best weights are stored and
        more training cannot make its score worse. Such a trial could still diverge and drop out of the ranking, so
        the cutoff leaves one place to spare: with `checkpoints.keep: 3`, it is the fourth best loss.
        """
        keep = self._keep
        is_auto_scheduler = self._planner.settings.scheduler.kind.proposes  # no other kind proposes points
        if self._replicates or not self._has_cutoffs or not isinstance(keep, int) or not is_auto_scheduler:
            return
        leaders = self._leading_losses
        leaders.pop(trial.record.id, None)
        scored = score_trial(trial.record, self._objectives)
        has_weights = scored.report is not None and scored.report.weights in trial.record.checkpoints
        if scored.losses and scored.is_comparable_to_full_runs and has_weights:
            leaders[trial.record.id] = scored.losses
        if len(leaders) > keep + 1:
            del leaders[max(leaders, key=leaders.__getitem__)]
        self._cutoff_with_paused = max(leaders.values()) if len(leaders) > keep else None


def _has_ended(trial: Candidate) -> bool:
    """Tell whether the trial has ended, and has not been reopened."""
    return trial.record.state in ENDED and not trial.active
