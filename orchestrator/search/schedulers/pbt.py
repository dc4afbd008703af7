"""Population-based training. Members pause at each boundary, so a population may outnumber the slots."""

import bisect
import math
import random
from typing import Any

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.search.schedulers.base import SLACK, Candidate, Decision, Scheduler
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

RESAMPLE = 0.25
FACTORS = (0.8, 1.25)
NUDGE = 0.1  # of the axis, where a factor would not move the value
MUTATIONS = 20


class PopulationTraining(Scheduler):
    """All goes by a member's curve, which has only the reports that hold the objective."""

    def _boundary(self, progress: float) -> float:
        """The last one at or before this progress."""
        every = self.options.every
        return math.floor(progress / every / SLACK) * every if every else progress

    def judge(self, trial: Candidate, report: Report) -> Action:
        before = trial.progress[-2] if len(trial.progress) > 1 else 0
        crossed = self._boundary(trial.reached) > (self._boundary(before) if self.options.every else 0)
        last = self.known_end and self.finishing(trial)
        return Action.PAUSE if crossed and report.saves and not last else Action.CONTINUE

    def _place(self, trial: Candidate) -> tuple[float, int]:
        """Its latest boundary, and how many reports before its last one had that same step."""
        repeats = len(trial.progress) - 1 - bisect.bisect_left(trial.progress, trial.reached)
        return self._boundary(trial.reached), 0 if self.options.every else repeats

    def _arrivals(self, place: tuple[float, int]) -> dict[Candidate, int]:
        """Where on its curve each member was at this place. One that was not scored there is left out."""
        boundary, repeats = place
        firsts = {x: bisect.bisect_left(x.progress, boundary * SLACK) + repeats for x in self.trials}
        come = {x: at for x, at in firsts.items() if at < len(x.progress) and x.record.state != "failed"}
        there = {x: at for x, at in come.items() if self._boundary(x.progress[at]) * SLACK <= boundary}
        if len(there) > 1:
            return there
        # Members that report at steps of their own never meet, so each counts with its first report from there on.
        return {x: at for x, at in come.items() if x in there or all(y.progress != boundary for y in x.record.reports)}

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if open_cell:
            return Decision()
        waiting = [trial for trial in self.trials if trial.waiting]
        if not waiting:
            return None
        place = min(map(self._place, waiting))
        arrivals = self._arrivals(place)
        # The value at the boundary, not the best so far: it is those weights that would be copied.
        losses = {trial: trial.values[at] for trial, at in arrivals.items()}
        # The best go first, so that by the turn of the worst, stragglers have arrived to be compared with.
        trial = min((x for x in waiting if self._place(x) == place), key=lambda x: losses.get(x, math.inf))
        ranked = sorted((x for x in losses if x.phase(place[0]) == trial.phase(place[0])), key=losses.__getitem__)
        count = max(1, math.floor(len(ranked) * self.options.quantile))
        if trial not in ranked[-count:] or self.finishing(trial):
            return Decision(trial)
        usable = [
            (donor, saved)
            for donor in ranked[:count]
            if losses[donor] < losses[trial] and donor.spec.cell is trial.spec.cell
            if (saved := _checkpoint(donor, donor.counts[arrivals[donor]]))
        ]
        if not usable:
            return Decision(trial)
        every = self.options.every
        generation = round(place[0] / every) if every else sum(progress > 0 for progress in trial.progress)
        generator = random.Random(f"{self.seed} {trial.record.place} {generation}")
        donor, checkpoint = generator.choice(usable)
        point = current_point(donor, checkpoint.reports)
        return Decision(trial, checkpoint, (*(_mutate(donor, point, generator) for _ in range(MUTATIONS)), point))

    def resumable(self) -> list[Candidate]:
        return [trial for trial in self.trials if trial.waiting]

    def held(self, trial: Candidate) -> set[str]:
        alive = [x.record for x in self.trials if x.active or x.record.state in UNFINISHED]
        oldest = min((self._boundary(_progress(x, x.resume_point)) for x in alive), default=math.inf) * SLACK
        record, failed = trial.record, (x.record for x in self.trials if x.record.state == "failed")
        retried = {change["step"] for x in failed for change in x.changes[-1:] if change["donor"] == record.id}
        saved = (x for x in record.checkpoints.values() if x.resumable)
        return {x.name for x in saved if _progress(record, x) >= oldest or x.step in retried}


class Replay(PopulationTraining):
    """Gives each trial the values of `changes`. It pauses where PBT would, since a resume seeds the trial anew."""

    def judge(self, trial: Candidate, report: Report) -> Action:
        due = report.saves and self._due(trial, report.step) and not self.finishing(trial)
        return Action.PAUSE if due else super().judge(trial, report)

    def _due(self, trial: Candidate, step: int) -> dict[str, Any] | None:
        """The values from this step on, if they differ from those so far."""
        done = max((change["step"] for change in trial.record.changes), default=-1)
        return self.options.values_at(step) if any(done < x.step <= step for x in self.options.changes) else None

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not (trial := next((x for x in self.trials if x.waiting), None)):
            return Decision() if open_cell else None
        return self.go_on(trial)

    def go_on(self, trial: Candidate) -> Decision:
        point = trial.record.resume_point
        values = self._due(trial, point.step) if point else None
        return Decision(trial, point, values=values) if values else Decision(trial)

    def held(self, trial: Candidate) -> set[str]:
        return set()


def _checkpoint(trial: Candidate, reports: int) -> Checkpoint | None:
    return next((x for x in trial.record.checkpoints.values() if x.resumable and x.reports == reports), None)


def _progress(record: TrialRecord, checkpoint: Checkpoint | None) -> float:
    """Of the last report before it."""
    reports = record.reports[max(checkpoint.reports - 1, 0) : checkpoint.reports] if checkpoint else []
    return reports[0].progress if reports else 0.0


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
