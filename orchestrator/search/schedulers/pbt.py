"""Population-based training. Members pause at each boundary, so a population may outnumber the slots."""

import math
import random
from typing import Any

from orchestrator.core.history import Checkpoint
from orchestrator.search.schedulers.base import SLACK, Entry, Move, Scheduler, Verdict
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

RESAMPLE = 0.25
FACTORS = (0.8, 1.25)
NUDGE = 0.1  # of the axis, where a factor would not move the value
MUTATIONS = 20


class PopulationTraining(Scheduler):
    pauses = True

    def generation(self, entry: Entry, reports: int | None = None) -> int:
        """How many boundaries it has passed, now or after this many reports."""
        past = entry.record.reports[:reports]
        if self.options.every:
            return math.floor(past[-1].progress / self.options.every / SLACK) if past else 0
        return sum(report.progress > 0 for report in past)

    def judge(self, entry: Entry) -> Verdict:
        crossed = self.generation(entry) > self.generation(entry, len(entry.record.reports) - 1)
        last = self.known_end and self.finishing(entry)
        return Verdict.PAUSE if crossed and entry.record.saves and not last else Verdict.CONTINUE

    def _arrival(self, entry: Entry, generation: int) -> int | None:
        """How many reports it had made when it reached this generation."""
        counts = range(1, len(entry.record.reports) + 1)
        return next((count for count in counts if self.generation(entry, count) >= generation), None)

    def _loss(self, entry: Entry, generation: int) -> float | None:
        """The value at the boundary, not the best so far: it is those weights that would be copied."""
        count = self._arrival(entry, generation)
        return entry.values[count - 1] if count and count <= len(entry.values) else None

    def _checkpoint(self, entry: Entry, generation: int) -> Checkpoint | None:
        count = self._arrival(entry, generation)
        return next((x for x in entry.record.checkpoints.values() if x.resumable and x.reports == count), None)

    def pick(self, opening: Cell | None) -> Move | None:
        if opening:
            return Move()
        waiting = [entry for entry in self.entries if entry.waiting]
        if not waiting:
            return None
        generation = min(map(self.generation, waiting))
        losses = {entry: loss for entry in self.entries if (loss := self._loss(entry, generation)) is not None}
        # The best go first, so that by the turn of the worst, stragglers have arrived to be compared with.
        entry = min((x for x in waiting if self.generation(x) == generation), key=lambda x: losses.get(x, math.inf))
        ranked = sorted(losses, key=losses.__getitem__)
        count = max(1, math.floor(len(ranked) * self.options.quantile))
        if entry not in ranked[-count:] or (self.end is not None and self.finishing(entry)):
            return Move(entry)
        donors = [(x, self._checkpoint(x, generation)) for x in ranked[:count] if losses[x] < losses[entry]]
        usable = [(x, point) for x, point in donors if point and x.cell_number == entry.cell_number]
        if not usable:
            return Move(entry)
        generator = random.Random(f"{self.seed} {entry.record.place} {generation}")
        donor, checkpoint = generator.choice(usable)
        point = current_point(donor, checkpoint.reports)
        return Move(entry, (donor, checkpoint), (*(_mutate(donor, point, generator) for _ in range(MUTATIONS)), point))

    def resumable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.waiting]

    def held(self, entry: Entry) -> set[str]:
        alive = [x.record.resume_point for x in self.entries if x.record.state in ("pending", "running", "paused")]
        oldest = min((point.reports if point else 0 for point in alive), default=math.inf)
        return {name for name, point in entry.record.checkpoints.items() if point.resumable and point.reports >= oldest}


def current_point(entry: Entry, reports: float = math.inf) -> Point:
    """The values under which the member made this many reports."""
    changes = [change for change in entry.record.changes if change["reports"] < reports]
    return dict(changes[-1]["point"]) if changes else entry.point


def _mutate(donor: Entry, point: Point, generator: random.Random) -> Point:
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

    return donor.cell.draw(pick)
