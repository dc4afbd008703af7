"""What the planner asks of a scheduler. The base class is `scheduler: none`."""

import bisect
import enum
from dataclasses import dataclass, field

from orchestrator.core.history import SCHEDULER, Checkpoint, TrialRecord
from orchestrator.core.ranking import Objective, losses
from orchestrator.spec import settings
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.trials import TrialSpec

SLACK = 1 - 1e-9  # 3 * 0.2 is not quite 0.6


class Verdict(enum.Enum):
    CONTINUE = "continue"
    PAUSE = "pause"
    STOP = "stop"


@dataclass(eq=False)
class Entry:
    """A trial, as the planner and the schedulers see it."""

    record: TrialRecord
    spec: TrialSpec
    cell_number: int
    cell: Cell
    point: Point
    objective: Objective
    repeat: bool = False
    out: bool = False  # queued or running
    progress: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # the loss that it would be ranked by at each report
    values: list[float] = field(default_factory=list)  # the loss reported there
    _read: tuple[int, int] = (0, 0)

    def refresh(self) -> None:
        """Bring the curve up to date with the record."""
        starts, count = self._read
        if starts != self.record.starts:
            self.progress, self.scores, self.values, count = [], [], [], 0
        for report in self.record.reports[count:]:
            if found := losses(report, [self.objective]):
                self.progress.append(max([report.progress, *self.progress[-1:]]))
                self.scores.append(found[0] if self.objective.at == "last" else min([found[0], *self.scores[-1:]]))
                self.values.append(found[0])
        self._read = self.record.starts, len(self.record.reports)

    def at(self, progress: float) -> float | None:
        """Its score at the first report that reaches this progress."""
        index = bisect.bisect_left(self.progress, progress * SLACK)
        return self.scores[index] if index < len(self.scores) else None

    @property
    def reached(self) -> float:
        return self.progress[-1] if self.progress else 0.0

    @property
    def waiting(self) -> bool:
        """Put aside by the scheduler, and free to be taken up again."""
        return not self.out and self.record.state == "paused" and self.record.reason == SCHEDULER


@dataclass(frozen=True)
class Move:
    """Continue `entry`, or start a new trial when there is none. `points` are to be tried first, in order."""

    entry: Entry | None = None
    donor: tuple[Entry, Checkpoint] | None = None
    points: tuple[Point, ...] = ()


class Scheduler:
    pauses = False

    def __init__(self, options: settings.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        """`end` is the progress of a whole run, where that is known. `size` is how many trials will compete."""
        self.options, self.seed, self.size, self.cells = options, seed, size, cells
        self.known_end, self.end = end is not None, end
        self.first: float | None = None  # the progress of a first report
        self.entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        """A trial joins. After a restart it brings its past, and nothing else is needed to go on."""
        self.entries.append(entry)
        self.observe(entry)

    def observe(self, entry: Entry) -> None:
        """Called after each of the trial's reports, and after each change of its state."""
        entry.refresh()
        if self.first is None:
            self.first = next((progress for progress in entry.progress if progress > 0), None)
        if entry.record.state == "completed" and not self.known_end:
            self.end = max(self.end or 0, entry.reached)

    def finishing(self, entry: Entry) -> bool:
        """Nothing is saved by stopping a trial at its last report."""
        return self.end is not None and entry.reached >= self.end * SLACK

    def judge(self, entry: Entry) -> Verdict:
        return Verdict.CONTINUE

    def pick(self, opening: Cell | None) -> Move | None:
        """What a free slot should do. `opening` is the cell that a new trial would be in, if one may start.

        None leaves the slot free until something changes.
        """
        return Move() if opening else None

    def resumable(self) -> list[Entry]:
        """The paused trials that `pick` would continue if slots were free, so that groups can be started for them."""
        return []

    def give_up(self) -> list[Entry]:
        """Paused trials that are no longer worth their disk."""
        return []

    def held(self, entry: Entry) -> set[str]:
        """The trial's checkpoints that others may still start from."""
        return set()
