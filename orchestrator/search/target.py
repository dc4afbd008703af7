"""Knows which trial stands at `objective.target`."""

from collections.abc import Callable, Sequence

from orchestrator.core.records import Report
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.target import falls_short_of_target, has_target, losses_on_target
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.roster import Roster


class TargetWatch:
    """Follows the trials whose score meets the target, and chooses the one whose configuration may still run.

    A trial that meets the target only holds the others back. It ends the sweep once it and its repeats have ended. If
    it diverges or fails before that, it no longer counts, and the others go on. They also go on while its configuration
    "falls short": a repeat has diverged, or the mean of its finished trials misses the target.
    """

    def __init__(self, objectives: Sequence[Objective], replicates: Replicates, roster: Roster) -> None:
        self._objectives = objectives
        self._replicates = replicates
        self._roster = roster
        self._losses: dict[Candidate, Losses] = {}  # of each trial that meets the target
        self._groups_falling_short: set[str] = set()
        self._stale: set[Candidate] = set()
        self._chosen: Candidate | None = None

    @property
    def on_target(self) -> Candidate | None:
        """The best trial that meets the target, or None if there is none.

        An earlier choice stands while its configuration has work left, so that two trials do not pause each other.
        """
        chosen = self._chosen
        if chosen is None or not self._stands(chosen) or not self.has_work_left(chosen):
            standing = (trial for trial in self._losses if self._stands(trial))
            self._chosen = min(standing, key=self._preference, default=None)
        return self._chosen

    def falling_short(self) -> list[Candidate]:
        """Return the trials that meet the target themselves, while their configurations do not."""
        return [trial for trial in self._losses if not self._stands(trial)]

    def _stands(self, trial: Candidate) -> bool:
        return trial in self._losses and trial.spec.group not in self._groups_falling_short

    def _preference(self, trial: Candidate) -> tuple[Losses, bool, int]:
        """Return a key that sorts the best score first, and among equal ones the configuration that lacks least."""
        replicate_count = len(self._roster.groups[trial.spec.group])
        return self._losses[trial], self.has_work_left(trial), -replicate_count

    def has_work_left(self, trial: Candidate) -> bool:
        """Tell whether any trial of this one's configuration is running, queued or paused by its scheduler."""
        return any(member.active or member.waiting for member in self._roster.groups[trial.spec.group])

    def note_report(self, trial: Candidate, arriving: Report) -> None:
        """Take in a report that is about to be recorded.

        A report never takes a trial off the target, so one that had to start again may run to its end.
        """
        losses = losses_on_target(trial.record, self._objectives, arriving)
        if losses:
            self._losses[trial] = losses

    def note_state(self, trial: Candidate) -> None:
        """Look anew at a trial that has joined the sweep or has left its slot, and at its configuration."""
        losses = losses_on_target(trial.record, self._objectives)
        if losses:
            self._losses[trial] = losses
        else:
            self._losses.pop(trial, None)
        self._review_configuration(trial.spec.group)

    def review(self, trial: Candidate) -> None:
        """Look anew at a trial whose score may have changed, unless it is stale."""
        if trial not in self._stale:
            self.note_state(trial)

    def _review_configuration(self, group: str) -> None:
        if not self._replicates or not has_target(self._objectives):
            return
        records = [member.record for member in self._roster.groups[group] if member not in self._stale]
        if falls_short_of_target(records, self._objectives):
            self._groups_falling_short.add(group)
        else:
            self._groups_falling_short.discard(group)

    def disregard(self, is_stale: Callable[[TrialRecord], object]) -> None:
        """Forget the stale trials, since their scores are not those of today's code and data."""
        if not has_target(self._objectives):
            return
        self._stale = {trial for trial in self._roster.trials.values() if is_stale(trial.record)}
        for trial in self._stale:
            self._losses.pop(trial, None)
            self._review_configuration(trial.spec.group)
