"""Population-based training. Members pause at each boundary, so a population may outnumber the slots."""

import math
import random
from typing import Any

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report
from orchestrator.search.schedulers.base import SLACK, Candidate, Decision, Scheduler
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

RESAMPLE = 0.25
FACTORS = (0.8, 1.25)
NUDGE = 0.1  # of the axis, where a factor would not move the value
MUTATIONS = 20


class PopulationTraining(Scheduler):
    pauses = True

    def generation(self, trial: Candidate, reports: int | None = None, *arriving: Report) -> int:
        """How many boundaries it has passed, now or after this many reports."""
        past = [*trial.record.reports[:reports], *arriving]
        if self.options.every:
            return math.floor(past[-1].progress / self.options.every / SLACK) if past else 0
        return sum(report.progress > 0 for report in past)

    def judge(self, trial: Candidate, report: Report) -> Action:
        crossed = self.generation(trial, None, report) > self.generation(trial)
        last = self.known_end and self.finishing(trial)
        return Action.PAUSE if crossed and report.saves and not last else Action.CONTINUE

    def _arrival(self, trial: Candidate, generation: int) -> int | None:
        """How many reports it had made when it reached this generation."""
        counts = range(1, len(trial.record.reports) + 1)
        return next((count for count in counts if self.generation(trial, count) >= generation), None)

    def _loss(self, trial: Candidate, generation: int) -> float | None:
        """The value at the boundary, not the best so far: it is those weights that would be copied."""
        count = self._arrival(trial, generation)
        return trial.values[count - 1] if count and count <= len(trial.values) else None

    def _checkpoint(self, trial: Candidate, generation: int) -> Checkpoint | None:
        count = self._arrival(trial, generation)
        return next((x for x in trial.record.checkpoints.values() if x.resumable and x.reports == count), None)

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if open_cell:
            return Decision()
        waiting = [trial for trial in self.trials if trial.waiting]
        if not waiting:
            return None
        generation = min(map(self.generation, waiting))
        losses = {trial: loss for trial in self.trials if (loss := self._loss(trial, generation)) is not None}
        # The best go first, so that by the turn of the worst, stragglers have arrived to be compared with.
        trial = min((x for x in waiting if self.generation(x) == generation), key=lambda x: losses.get(x, math.inf))
        ranked = sorted(losses, key=losses.__getitem__)
        count = max(1, math.floor(len(ranked) * self.options.quantile))
        if trial not in ranked[-count:] or (self.end is not None and self.finishing(trial)):
            return Decision(trial)
        donors = [(x, self._checkpoint(x, generation)) for x in ranked[:count] if losses[x] < losses[trial]]
        usable = [(x, point) for x, point in donors if point and x.spec.cell is trial.spec.cell]
        if not usable:
            return Decision(trial)
        generator = random.Random(f"{self.seed} {trial.record.place} {generation}")
        donor, checkpoint = generator.choice(usable)
        point = current_point(donor, checkpoint.reports)
        return Decision(trial, checkpoint, (*(_mutate(donor, point, generator) for _ in range(MUTATIONS)), point))

    def resumable(self) -> list[Candidate]:
        return [trial for trial in self.trials if trial.waiting]

    def held(self, trial: Candidate) -> set[str]:
        alive = [x.record.resume_point for x in self.trials if x.record.state in ("pending", "running", "paused")]
        oldest = min((point.reports if point else 0 for point in alive), default=math.inf)
        return {name for name, point in trial.record.checkpoints.items() if point.resumable and point.reports >= oldest}


def current_point(trial: Candidate, reports: float = math.inf) -> Point:
    """The values under which the member made this many reports."""
    changes = [change for change in trial.record.changes if change["reports"] < reports]
    return dict(changes[-1]["point"]) if changes else trial.spec.point


def _mutate(donor: Candidate, point: Point, generator: random.Random) -> Point:
    fresh = at_random(generator)

    def pick(name: str, axis: Searched) -> Any:
        if name not in point or generator.random() < RESAMPLE:
            return fresh(name, axis)
        if isinstance(axis, Choice):
            return point[name]
        factor, position = generator.choice(FACTORS), axis.position(point[name]) or 0
        scaled = axis.position(point[name] * factor)
        if scaled is None or scaled == position:
            nudge = max(NUDGE, 1 / (axis.count or math.inf))
            scaled = min(max(position + math.copysign(nudge, factor - 1), 0), 1)
        return axis.value(scaled)

    return donor.spec.cell.draw(pick)
