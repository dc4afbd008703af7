"""Implements population-based training, and the replay of one member's schedule.

A "member" is a trial of the population. A "boundary" is a progress at which members are compared: each multiple of
`scheduler.every`, or else each report. Members pause at each boundary, so a population may outnumber the slots.
A "donor" is a good member whose checkpoint a bad one continues from.
"""

import bisect
import math
import random
from typing import Any, NamedTuple

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.search.candidate import SLACK, Candidate
from orchestrator.search.schedulers.base import Decision, Scheduler
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

RESAMPLE_PROBABILITY = 0.25
PERTURBATION_FACTORS = (0.8, 1.25)
NUDGE = 0.1  # of the axis, where a factor would not move the value
MUTATIONS_OFFERED = 20  # the first that is valid is taken


class _Generation(NamedTuple):
    """A place on the members' curves at which they are compared."""

    boundary: float  # as progress
    repeats: int  # without `every`: how many earlier reports of the member had that same progress


class _Donor(NamedTuple):
    trial: Candidate
    checkpoint: Checkpoint


class PopulationTraining(Scheduler):
    """At each boundary, the worst members take over the weights of the best, with perturbed values.

    Everything goes by a member's curve, which has only the reports that hold the objective.
    """

    def _boundary(self, progress: float) -> float:
        """Return the last boundary at or before this progress. Without `every`, each report is one."""
        every = self.options.every
        return math.floor(progress / every / SLACK) * every if every else progress

    def judge(self, trial: Candidate, report: Report) -> Action:
        previous_boundary = self._boundary(trial.previously_reached) if self.options.every else 0
        has_crossed_boundary = self._boundary(trial.reached) > previous_boundary
        is_last_report = self.recipe_knows_end and self.is_at_end(trial)
        if has_crossed_boundary and report.saves and not is_last_report:
            return Action.PAUSE
        return Action.CONTINUE

    def _generation(self, trial: Candidate) -> _Generation:
        """Return the latest generation that the member has reached."""
        boundary = self._boundary(trial.reached)
        if self.options.every:
            return _Generation(boundary=boundary, repeats=0)
        first_with_same_progress = bisect.bisect_left(trial.progress, trial.reached)
        return _Generation(boundary=boundary, repeats=len(trial.progress) - 1 - first_with_same_progress)

    def _arrivals(self, generation: _Generation) -> dict[Candidate, int]:
        """Return the members that were scored at a generation, each with the index of that point on its curve."""
        boundary = generation.boundary
        passed: dict[Candidate, int] = {}
        for member in self.trials:
            index = bisect.bisect_left(member.progress, boundary * SLACK) + generation.repeats
            if index < len(member.progress) and member.record.state != "failed":
                passed[member] = index
        scored_at_boundary = {
            member: index
            for member, index in passed.items()
            if self._boundary(member.progress[index]) * SLACK <= boundary
        }
        if len(scored_at_boundary) > 1:
            return scored_at_boundary
        # Members that report at different steps never meet at a boundary, so each counts with its first later report.
        # One that did report at the boundary, but without the objective, is left out.
        return {
            member: index
            for member, index in passed.items()
            if member in scored_at_boundary or all(report.progress != boundary for report in member.record.reports)
        }

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """Start all members first. Then continue one of the oldest generation, from a donor if it trails."""
        if open_cell:
            return Decision()
        waiting = self.resumable()
        if not waiting:
            return None
        generation = min(self._generation(member) for member in waiting)
        arrivals = self._arrivals(generation)
        # The value at the boundary counts, and not the best so far, since it is those weights that would be copied.
        losses = {member: member.smoothed_losses[index] for member, index in arrivals.items()}
        # The best go first, so that by the turn of the worst, stragglers have arrived to be compared with.
        due = [member for member in waiting if self._generation(member) == generation]
        trial = min(due, key=lambda member: losses.get(member, math.inf))
        donors = self._donors(trial, generation, arrivals, losses)
        if not donors:
            return Decision(trial=trial)
        return self._exploit(trial, generation, donors)

    def _donors(
        self, trial: Candidate, generation: _Generation, arrivals: dict[Candidate, int], losses: dict[Candidate, float]
    ) -> list[_Donor]:
        """Return the top members of its cell that the trial could copy. There are none unless it is among the worst."""
        phase = trial.phase_at(generation.boundary)
        rivals = [member for member in losses if member.phase_at(generation.boundary) == phase]
        rivals.sort(key=lambda member: losses[member])
        quantile_size = max(1, math.floor(len(rivals) * self.options.quantile))
        if trial not in rivals[-quantile_size:] or self.is_at_end(trial):
            return []
        donors = []
        for member in rivals[:quantile_size]:
            if losses[member] < losses[trial] and member.spec.cell is trial.spec.cell:
                checkpoint = _checkpoint_after(member, member.report_counts[arrivals[member]])
                if checkpoint:
                    donors.append(_Donor(trial=member, checkpoint=checkpoint))
        return donors

    def _exploit(self, trial: Candidate, generation: _Generation, donors: list[_Donor]) -> Decision:
        """Return the decision to continue from a random donor, under a mutation of the donor's values.

        Several mutations are offered, of which the first valid one is used. The donor's own values come last.
        """
        if self.options.every:
            generation_number = round(generation.boundary / self.options.every)
        else:
            generation_number = len([progress for progress in trial.progress if progress > 0])
        generator = random.Random(f"{self.seed} {trial.record.place} {generation_number}")
        donor = generator.choice(donors)
        point = _point_after(donor.trial, donor.checkpoint.reports)
        mutations = [_mutate(point, donor.trial.spec.cell, generator) for _ in range(MUTATIONS_OFFERED)]
        return Decision(trial=trial, donor=donor.checkpoint, points=(*mutations, point))

    def resumable(self) -> list[Candidate]:
        return [member for member in self.trials if member.waiting]

    def held(self, trial: Candidate) -> set[str]:
        """Return the names of the trial's checkpoints that another member may still copy.

        These are the ones at or after the boundary of the unfinished member that is furthest behind, and those that a
        failed member copied last, which its retry will need again.
        """
        unfinished = [member.record for member in self.trials if member.active or member.record.state in UNFINISHED]
        boundaries = [self._boundary(_progress_at(record, record.resume_point)) for record in unfinished]
        oldest_boundary = min(boundaries, default=math.inf) * SLACK
        steps_for_retries = self._steps_copied_by_failed_members(trial.record)
        return {
            checkpoint.name
            for checkpoint in trial.record.checkpoints.values()
            if checkpoint.resumable
            and (_progress_at(trial.record, checkpoint) >= oldest_boundary or checkpoint.step in steps_for_retries)
        }

    def _steps_copied_by_failed_members(self, donor: TrialRecord) -> set[int]:
        """Return the steps at which members that have failed since took their latest weights from this donor."""
        steps = set()
        for member in self.trials:
            changes = member.record.changes
            if member.record.state == "failed" and changes and changes[-1]["donor"] == donor.id:
                steps.add(changes[-1]["step"])
        return steps


class Replay(PopulationTraining):
    """Gives each trial the values in `scheduler.changes`, at the steps that are listed there.

    It also pauses at each boundary as PBT would, since resuming seeds the trial anew and so affects its results.
    """

    def judge(self, trial: Candidate, report: Report) -> Action:
        if report.saves and self._new_values(trial, report.step) and not self.is_at_end(trial):
            return Action.PAUSE
        return super().judge(trial, report)

    def _new_values(self, trial: Candidate, step: int) -> dict[str, Any] | None:
        """Return the values that hold from this step on, or None if no change has come due since the trial's last."""
        last_changed_step = max((change["step"] for change in trial.record.changes), default=-1)
        if any(last_changed_step < change.step <= step for change in self.options.changes):
            return self.options.values_at(step)
        return None

    def pick(self, open_cell: Cell | None) -> Decision | None:
        waiting = self.resumable()
        if waiting:
            return self.go_on(waiting[0])
        return Decision() if open_cell else None

    def go_on(self, trial: Candidate) -> Decision:
        checkpoint = trial.record.resume_point
        values = self._new_values(trial, checkpoint.step) if checkpoint else None
        if values:
            # New values are applied like a PBT exploit, with the trial's own checkpoint as the donor.
            return Decision(trial=trial, donor=checkpoint, values=values)
        return Decision(trial=trial)

    def held(self, trial: Candidate) -> set[str]:
        """Return nothing, since no trial of a replay starts from another's checkpoint."""
        return set()


def _checkpoint_after(trial: Candidate, reports: int) -> Checkpoint | None:
    """Return the resumable checkpoint that the trial saved after so many reports, if it still has one."""
    for checkpoint in trial.record.checkpoints.values():
        if checkpoint.resumable and checkpoint.reports == reports:
            return checkpoint
    return None


def _progress_at(record: TrialRecord, checkpoint: Checkpoint | None) -> float:
    """Return the progress of the last report before a checkpoint, or zero if there is none."""
    if checkpoint and 0 < checkpoint.reports <= len(record.reports):
        return record.reports[checkpoint.reports - 1].progress
    return 0.0


def _point_after(trial: Candidate, reports: int) -> Point:
    """Return the values under which the member made the last of so many reports."""
    changes = [change for change in trial.record.changes if change["reports"] < reports]
    return dict(changes[-1]["point"]) if changes else trial.spec.point


def _mutate(point: Point, cell: Cell, generator: random.Random) -> Point:
    """Return a copy of a point in which some axes are drawn anew, and each other number is scaled up or down."""
    pick_at_random = at_random(generator)

    def pick(name: str, axis: Searched) -> object:
        if name not in point or generator.random() < RESAMPLE_PROBABILITY:
            return pick_at_random(name, axis)
        if isinstance(axis, Choice):
            return point[name]
        factor = generator.choice(PERTURBATION_FACTORS)
        old_position = axis.position(point[name]) or 0
        new_position = axis.position(point[name] * factor)
        # The scaled value may be out of range or between the axis's steps, and zero does not move at all.
        if new_position is None or new_position == old_position:
            one_value_further = 1 / (axis.count or math.inf)
            nudge = math.copysign(max(NUDGE, one_value_further), factor - 1)
            new_position = min(max(old_position + nudge, 0), 1)
        return axis.value(new_position)

    return cell.draw(pick)
