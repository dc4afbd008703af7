"""What the planner asks of a scheduler. The base class is `scheduler: none`."""

import bisect
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Note, Report
from orchestrator.core.scoring.curve import window_mean
from orchestrator.core.scoring.objective import Objective, report_losses
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.spec import methods
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.trials import TrialSpec

if TYPE_CHECKING:
    from orchestrator.search.budget.budget import Budget
    from orchestrator.search.warm_start.sources import Sources

SLACK = 1 - 1e-9  # 3 * 0.2 is not quite 0.6
LAST_RUNG = 2 / 3  # of a run. A later stop would save too little, and lose a final score


class Phase(NamedTuple):
    """Under wsd the loss drops in the cooldown and rankings flip there, so only scores of one phase are compared."""

    length: int = 0  # zero under any other schedule
    cooling_from: float | None = None


@dataclass(eq=False)
class Candidate:
    """A trial, as the planner and the schedulers see it."""

    record: TrialRecord
    spec: TrialSpec
    objective: Objective
    repeat: bool = False
    active: bool = False  # queued or running
    progress: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # the loss that it would be ranked by at each report
    values: list[float] = field(default_factory=list)  # the loss reported there, smoothed
    counts: list[int] = field(default_factory=list)  # how many reports it had made, with those that lack the objective
    _reported: list[float] = field(default_factory=list)
    _read: tuple[int, int] = (0, 0)

    def refresh(self, *arriving: Report) -> None:
        """Bring the curve up to date with the record, and with a report that is judged before it is recorded."""
        (known, count), breaks = self._read, self.record.starts + self.record.retractions
        if known != breaks:
            self.progress, self.scores, self.values, self.counts, self._reported, count = [], [], [], [], [], 0
        for made, report in enumerate([*self.record.reports[count:], *arriving], start=count + 1):
            if found := report_losses(report, [self.objective]):
                self.progress.append(max([report.progress, *self.progress[-1:]]))
                self._reported.append(found[0])
                self.values.append(value := window_mean(self._reported[-self.objective.smooth :]))
                anew = self.objective.at == "last" or len(self.values) == self.objective.smooth  # the first whole one
                self.scores.append(value if anew else min([value, *self.scores[-1:]]))
                self.counts.append(made)
        self._read = breaks, max(count, len(self.record.reports)) + len(arriving)

    def at(self, progress: float) -> float | None:
        """Its score at the first report that reaches this progress."""
        index = bisect.bisect_left(self.progress, progress * SLACK)
        return self.scores[index] if index < len(self.scores) else None

    def _wsd(self) -> tuple[int, float] | None:
        """Under that schedule: its length, and the progress after which it cools down."""
        if (not self.spec.recipe.forks_at_any_step) or (
            path := self.spec.trajectory(self.record.scale)
        ).cools_after is None:
            return None
        return path.length, path.cools_after / max(path.length, 1)

    def phase(self, progress: float) -> Phase:
        """At the report that `at` reads."""
        if not (wsd := self._wsd()) or not self.progress:
            return Phase()
        index = min(bisect.bisect_left(self.progress, progress * SLACK), len(self.progress) - 1)
        return Phase(wsd[0], None if self.progress[index] * SLACK <= wsd[1] else wsd[1])

    def last_flat(self) -> tuple[Phase, float] | None:
        """Its score before its cooldown."""
        if (wsd := self._wsd()) and (count := bisect.bisect_right(self.progress, wsd[1] / SLACK)):
            return None if self.record.state == "diverged" else (Phase(wsd[0]), self.scores[count - 1])
        return None

    @property
    def reached(self) -> float:
        return self.progress[-1] if self.progress else 0.0

    @property
    def waiting(self) -> bool:
        """Put aside by the scheduler, and free to be taken up again."""
        return not self.active and self.record.state == "paused" and self.record.reason == "scheduler"


@dataclass(frozen=True)
class Decision:
    """Continue `trial`, or start a new trial when there is none. `points` are to be tried first, in order."""

    trial: Candidate | None = None
    donor: Checkpoint | None = None  # another trial's, to continue from under the first valid point
    points: tuple[Point, ...] = ()
    values: dict[str, Any] | None = None  # by dotted key, to continue from `donor` under, in place of a point
    note: dict[str, Any] | None = None  # to store with the trial, and to give back to `add`


class Scheduler:
    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        """`end` is the progress of a whole run, where that is known. `size` is how many trials will compete."""
        self.options, self.seed, self.size, self.cells = options, seed, size, cells
        self.known_end, self.end = end is not None, end
        self.first: float | None = None  # the progress of a first report
        self.trials: list[Candidate] = []
        self.pauses = options.kind.pauses
        self.unsaved: list[Note] = []  # the planner stores these before it acts
        self.closing = False  # limits.patience has run out

    @classmethod
    def expected_runs(
        cls, options: methods.Scheduler, size: float, first: float, end: float, started: float, spent: float
    ) -> float:
        """The whole runs of compute that are still to come, when `started` of `size` trials have had `spent`."""
        return size - spent

    def join(self, budget: "Budget", share: float, sources: "Sources") -> None:
        """Before any trial: the sweep's budget, this scheduler's share of it, and what its cells can learn from."""

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        """A trial joins. After a restart its curve and its notes must lead to the same decisions as before."""
        self.trials.append(trial)
        self.observe(trial)

    def observe(self, trial: Candidate) -> None:
        """Called after each of the trial's reports, and after each change of its state."""
        trial.refresh()
        if self.first is None:
            self.first = next((progress for progress in trial.progress if progress > 0), None)
        if trial.record.state == "completed" and not self.known_end:
            self.end = max(self.end or 0, trial.reached)

    def reconsider(self) -> None:
        """Called when a trial's reports have been retracted, since rungs may have been laid by them."""
        self.first = None
        for trial in self.trials:
            trial.refresh()
        firsts = {x: next((progress for progress in x.progress if progress > 0), math.inf) for x in self.trials}
        for trial in sorted(firsts, key=firsts.__getitem__):
            self.observe(trial)

    def finishing(self, trial: Candidate) -> bool:
        """Nothing is saved by stopping a trial at its last report."""
        return self.end is not None and trial.reached >= self.end * SLACK

    def judge(self, trial: Candidate, report: Report) -> Action:
        """The report is on the trial's curve, and not yet in its record."""
        return Action.CONTINUE

    def goes_first(self) -> bool:
        """Whether free slots are its own for now, and not the other cells' in turn."""
        return False

    def has_ended(self, trial: Candidate) -> bool:
        """Whether it counts against limits.patience."""
        return trial.record.state in ENDED and not trial.active

    def is_worth_saving(self, trial: Candidate, seconds: float, pause: float) -> bool:
        """It is about to pause. That takes `pause` seconds with a checkpoint, and without one `seconds` are lost."""
        return True

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """What a free slot should do. `open_cell` is the cell that a new trial would be in, if one may start.

        None leaves the slot free until something changes.
        """
        return Decision() if open_cell else None

    def go_on(self, trial: Candidate) -> Decision:
        """How a paused trial continues when the choice has fallen on it."""
        return Decision(trial)

    def resumable(self) -> list[Candidate]:
        """The paused trials that `pick` would continue if slots were free, so that groups can be started for them."""
        return []

    def give_up(self) -> list[Candidate]:
        """Paused trials that are no longer worth their disk."""
        return []

    def held(self, trial: Candidate) -> set[str]:
        """The trial's checkpoints that others may still start from."""
        return set()
