"""Implements population-based training, and the replay of one member's schedule.

A "member" is a trial of the population. A "boundary" is a progress at which members are compared: each multiple of
`scheduler.every`, or else each report. Members pause at each boundary, so a population may outnumber the slots.
A "donor" is a good member whose checkpoint a bad one continues from.
"""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report
from orchestrator.search.candidate import Candidate
from orchestrator.search.schedulers.base import Decision, Scheduler
from orchestrator.search.schedulers.population import Arrival, Generation, Population
from orchestrator.spec import methods
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

RESAMPLE_PROBABILITY = 0.25
PERTURBATION_FACTORS = (0.8, 1.25)
NUDGE = 0.1  # of the axis, where a factor would not move the value
MUTATIONS_OFFERED = 20  # the first that is valid is taken
MAX_DONORS_CONSIDERED = 64  # of more top members than this, an even sample is considered


class _Donor(NamedTuple):
    trial: Candidate
    checkpoint: Checkpoint


class PopulationTraining(Scheduler):
    """At each boundary, the worst members take over the weights of the best, with perturbed values.

    Everything goes by a member's curve, which has only the reports that hold the objective.
    """

    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        super().__init__(options, seed, end, size, cells)
        self._population = Population(options.every)

    def observe(self, trial: Candidate) -> None:
        super().observe(trial)
        self._population.watch(trial)

    def judge(self, trial: Candidate, report: Report) -> Action:
        previous_boundary = self._population.boundary(trial.previously_reached) if self.options.every else 0
        has_crossed_boundary = self._population.boundary(trial.reached) > previous_boundary
        is_last_report = self.recipe_knows_end and self.is_at_end(trial)
        if has_crossed_boundary and report.saves and not is_last_report:
            return Action.PAUSE
        return Action.CONTINUE

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """Start all members first. Then continue one of the oldest generation, from a donor if it trails."""
        if open_cell:
            return Decision()
        # The best go first, so that by the turn of the worst, stragglers have arrived to be compared with.
        trial = next(self._population.waiting(), None)
        if not trial:
            return None
        generation = self._population.generation(trial)
        donors = self._donors(trial, generation)
        self._population.watch(trial)
        if not donors:
            return Decision(trial=trial)
        return self._exploit(trial, generation, donors)

    def go_on(self, trial: Candidate) -> Decision:
        self._population.watch(trial)
        return super().go_on(trial)

    def _donors(self, trial: Candidate, generation: Generation) -> list[_Donor]:
        """Return the top members of its cell that the trial could copy. There are none unless it is among the worst."""
        standing = self._population.standing(trial, generation)
        if not standing or self.is_at_end(trial):
            return []
        rank, rivals = standing
        quantile_size = max(1, math.floor(len(rivals) * self.options.quantile))
        if rank < len(rivals) - quantile_size:
            return []
        stride = math.ceil(quantile_size / MAX_DONORS_CONSIDERED)
        donors = _donors_among(rivals[trial.record.place % stride : quantile_size : stride], rivals[rank])
        return donors or _donors_among(rivals[:quantile_size], rivals[rank])

    def _exploit(self, trial: Candidate, generation: Generation, donors: list[_Donor]) -> Decision:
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

    def resumable(self) -> Iterable[Candidate]:
        return self._population.waiting()

    def held(self, trial: Candidate) -> set[str]:
        """Return the names of the trial's checkpoints that another member may still copy."""
        return {
            checkpoint.name
            for checkpoint in trial.record.checkpoints.values()
            if checkpoint.resumable and self._population.may_be_copied(trial.record, checkpoint)
        }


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
        waiting = list(self.resumable())
        if waiting:
            return self.go_on(self._population.first_to_join(waiting))
        return Decision() if open_cell else None

    def go_on(self, trial: Candidate) -> Decision:
        self._population.watch(trial)
        checkpoint = trial.record.resume_point
        values = self._new_values(trial, checkpoint.step) if checkpoint else None
        if values:
            # New values are applied like a PBT exploit, with the trial's own checkpoint as the donor.
            return Decision(trial=trial, donor=checkpoint, values=values)
        return Decision(trial=trial)

    def held(self, trial: Candidate) -> set[str]:
        """Return nothing, since no trial of a replay starts from another's checkpoint."""
        return set()


def _donors_among(leaders: Sequence[Arrival], trailing: Arrival) -> list[_Donor]:
    """Return the leaders that beat the trailing member, are of its cell, and still have the checkpoint to copy."""
    donors = []
    for leader in leaders:
        member = leader.member
        if leader.loss < trailing.loss and member.spec.cell is trailing.member.spec.cell:
            checkpoint = _checkpoint_after(member, member.report_counts[leader.point])
            if checkpoint:
                donors.append(_Donor(trial=member, checkpoint=checkpoint))
    return donors


def _checkpoint_after(trial: Candidate, reports: int) -> Checkpoint | None:
    """Return the resumable checkpoint that the trial saved after so many reports, if it still has one."""
    for checkpoint in trial.record.checkpoints.values():
        if checkpoint.resumable and checkpoint.reports == reports:
            return checkpoint
    return None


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
