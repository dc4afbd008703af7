"""The planner's view of a grid cell, and of the cells whose trials compete."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_RUN, score_trial
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.schedulers.base import Candidate, Scheduler
from orchestrator.spec.sweep import PlannedCell

RIVALS = 200  # earlier trials that an unfinished one is held against


@dataclass(eq=False)
class CellState:
    planned: PlannedCell
    shape: int  # the same for cells whose trials need the same resources
    scope: "Scope"
    sampler: Sampler | None
    count: int = 0
    follows: bool = False  # it starts with its lineage, and waits for a trunk
    whole: deque[tuple[Candidate, float]] = field(default_factory=lambda: deque(maxlen=RIVALS))  # with their losses

    @property
    def left(self) -> int:
        return max(self.planned.size - self.count, 0)

    def outcome(self, trial: Candidate, objectives: Sequence[Objective]) -> Losses | None:
        """For its sampler. One that stopped early is no better than the whole runs that were ahead of it there."""
        found, whole = score_trial(trial.record, objectives), self.whole
        if not found.losses or found.tier or found.losses[1:]:
            return found.losses
        if trial.record.state == "completed":
            whole.append((trial, found.losses[0]))
        if found.reach == FULL_RUN:
            return found.losses
        own = found.losses[0]
        ahead = [loss for x, loss in whole if (then := x.at(trial.reached)) is not None and then < own]
        return (max([own, *ahead]),)


@dataclass(eq=False)
class Scope:
    """The trials that compete under one scheduler."""

    scheduler: Scheduler
    shape: int
    open: deque[CellState] = field(default_factory=deque)
    turns: int = 0

    @property
    def next_cell(self) -> CellState | None:
        while self.open and not self.open[0].left:
            self.open.popleft()
        return self.open[0] if self.open else None

    def pass_turn(self, cell: CellState) -> None:
        if cell.left and self.next_cell is cell and self.open[-1].shape == cell.shape:
            self.open.rotate(-1)
