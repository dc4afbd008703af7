"""Which checkpoints are worth writing, and which can go."""

from collections.abc import Iterable, Iterator

from orchestrator.core.records import Report
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, report_losses
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.standing import FULL_RUN, score_trial
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search.planner import Planner
from orchestrator.search.schedulers.base import Candidate

FIRST = 0, -FULL_RUN  # the tier and reach of a score that any other can be held against


class Retention:
    """Looks only at the trials in the ranking that still hold checkpoints, so its cost does not grow."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.objectives, self.options = planner.objectives, planner.settings.checkpoints
        self.seeds = len(planner.spec.seeds)
        self.holders: dict[str, Candidate] = {}
        self._bar: Losses | None = None
        self._paused_bar: Losses | None = None

    def wants_weights(self, record: TrialRecord, report: Report, more_to_come: bool) -> bool:
        """For a report that is about to be recorded. `more_to_come` is true only when that is certain."""
        options = self.options
        if options.save == "none" or options.keep == 0 or not report_losses(report, self.objectives):
            return False
        if options.save == "all":
            return True
        if options.save == "last" or self.objectives[0].at == "last":
            return not more_to_come
        scorer = LearningCurve.of(record, self.objectives)
        if not (ranked := scorer.preview(report)) or any(
            x and ranked.losses > x for x in (self._bar, self._paused_bar)
        ):
            return False
        return not scorer.best or ranked < scorer.best

    def surplus(self, changed: Iterable[Candidate]) -> Iterator[tuple[TrialRecord, str]]:
        """The checkpoints that can go, now that these trials have saved or changed state."""
        self.holders |= {trial.record.id: trial for trial in changed if trial.record.checkpoints}
        if self.options.keep == "all" and not self.planner.pauses:
            trials, keepers = list(self.holders.values()), set(self.holders)
            self.holders = {x.record.id: x for x in trials if self.planner.sharing.held(x.record)}
        else:
            trials = list(self.holders.values())
            keepers = self._keepers([trial for trial in trials if _over(trial)])
            self._paused_bar = self._bar_among(trials)
        for trial in trials:
            record = trial.record
            needed = self._needed(trial, record.id in keepers or not _over(trial))
            needed |= self.planner.scheduler(trial).held(trial)
            for point in self.planner.sharing.held(record):  # a branch's best report may lie before the fork
                needed |= {point.name, *self.weights(record, point.reports)}
            yield from ((record, name) for name in list(record.checkpoints) if name not in needed)
            if not needed:
                self.holders.pop(record.id, None)

    def _bar_among(self, holders: list[Candidate]) -> Losses | None:
        """Under `auto` few trials end before the sweep does, but a paused one's best value holds too.

        It is one place lower than `keep`, since such a trial may yet go on and diverge.
        """
        if self.seeds or not isinstance(self.options.keep, int) or not self.planner.settings.scheduler.kind.proposes:
            return None
        found = (score_trial(trial.record, self.objectives) for trial in holders)
        held = [x for x in found if x.sort_key[:2] == FIRST and x.report and x.report.weights in x.trial.checkpoints]
        return next(iter(sorted(x.losses or () for x in held)[self.options.keep :]), None)

    def _keepers(self, ended: list[Candidate]) -> set[str]:
        keep = self.options.keep
        if keep in ("all", 0) or not any(score_trial(x.record, self.objectives).losses for x in ended):
            return {trial.record.id for trial in ended} if keep else set()
        assert isinstance(keep, int)
        holding = {
            trial.record.id for trial in ended if self.weights(trial.record, None) & set(trial.record.checkpoints)
        }
        rivals = {other.record.id: other.record for trial in ended for other in self.planner.groups[trial.spec.group]}
        ranked = rank(
            rivals.values() if self.seeds else (x.record for x in ended), self.objectives, self.planner.spec.replicates
        )
        order = [item for item in ranked.order if item.trial.id in holding]
        kept = order[:keep] + ranked.pareto
        if (
            not self.seeds
            and len(self.objectives) == 1
            and len(order) >= keep
            and order[keep - 1].sort_key[:2] == FIRST
        ):
            self._bar = order[keep - 1].losses
        # A configuration whose repeats are still to come may yet lead.
        top = self.planner.settings.seeds.top
        for place, group in enumerate(x for x in ranked.groups if not x.is_complete):
            unfinished = any(item.trial.state not in (*ENDED, "failed") for item in group.members)
            if unfinished or (top and place < top and not self.planner.repeating):
                kept += group.members[:keep]
        return {item.trial.id for item in kept}

    def weights(self, record: TrialRecord, count: int | None) -> set[str]:
        """The checkpoints that hold the weights of its first `count` reports, as far as they are worth keeping."""
        reports = record.reports
        made = sorted((x.reports, name) for name, x in record.checkpoints.items() if 0 < x.reports <= len(reports))
        held = [name for at, name in made if reports[at - 1].weights == name and (count is None or at <= count)]
        if self.options.save == "best":
            # Among those that exist, so that another objective, or a typo in it, does not cost the trial all of them.
            ranked = LearningCurve.of(record, self.objectives).by_checkpoint
            if scored := [name for name in held if name in ranked]:
                return {min(scored, key=ranked.__getitem__)}
        return set(held[-1:] if self.options.save in ("best", "last") else held)

    def _needed(self, trial: Candidate, keeps_weights: bool) -> set[str]:
        record = trial.record
        needed = self.weights(record, None) if keeps_weights else set()
        point = record.resume_point
        reopens = not _over(trial) or record.reason in ("trial_time", "budget")
        if point and reopens:  # a resume forgets later reports, and the best before them counts again
            needed |= {point.name, *self.weights(record, point.reports)}
        if point and keeps_weights and record.state == "completed" and trial.spec.recipe.stops_early(trial.spec.config):
            needed.add(point.name)
        return needed


def _over(trial: Candidate) -> bool:
    """It has ended, and has not been reopened."""
    return trial.record.state in ENDED and not trial.active
