"""Knows which trial stands at `objective.target`."""

from collections.abc import Callable, Sequence

from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import losses_on_target
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.roster import Roster


class TargetWatch:
    """Follows the trials whose score meets the target, and chooses the one whose configuration may still run.

    A trial that meets the target only holds the others back. It ends the sweep once it and its repeats have ended. If
    it diverges or fails before that, it no longer counts, and the others go on.
    """

    def __init__(self, objectives: Sequence[Objective], roster: Roster) -> None:
        self._objectives = objectives
        self._roster = roster
        self._losses: dict[Candidate, Losses] = {}  # of each trial that meets the target
        self._chosen: Candidate | None = None

    @property
    def on_target(self) -> Candidate | None:
        """The best trial that meets the target, or None if there is none.

        An earlier choice stands while its configuration has work left, so that two trials do not pause each other.
        """
        chosen = self._chosen
        if chosen is None or chosen not in self._losses or not self.has_work_left(chosen):
            self._chosen = min(self._losses, key=self._preference, default=None)
        return self._chosen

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
        """Look anew at a trial that has joined the sweep or has left its slot."""
        losses = losses_on_target(trial.record, self._objectives)
        if losses:
            self._losses[trial] = losses
        else:
            self._losses.pop(trial, None)

    def disregard(self, is_stale: Callable[[TrialRecord], object]) -> None:
        """Forget the stale trials, since their scores are not those of today's code and data."""
        self._losses = {trial: losses for trial, losses in self._losses.items() if not is_stale(trial.record)}
