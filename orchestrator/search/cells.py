"""Defines the planner's view of one grid cell, and of the cells whose trials compete under one scheduler."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import UNMEASURED, ScoredTrial, has_finished, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.outlook import Outlook
from orchestrator.search.proxy.interface import Guide
from orchestrator.search.samplers.interface import Sampler
from orchestrator.search.schedulers.base import Scheduler
from orchestrator.spec.sweep import PlannedCell

MAX_COMPLETED_RUNS = 200  # a trial that stopped early is compared with so many of its cell's latest completed trials


class CompletedRun(NamedTuple):
    """A trial that ran to its end, with its final loss."""

    trial: Candidate
    loss: float


@dataclass(eq=False)
class CellState:
    """One cell of the grid, with its sampler and a count of the configurations that it has started."""

    planned: PlannedCell
    shape: int  # the same for cells whose trials need the same resources
    scope: "Scope"
    sampler: Sampler | None  # None if the cell has no searched axis
    count: int = 0  # of the configurations that it has started
    allowed: float = math.inf  # the count up to which an open-ended search may go, as things stand
    is_stopped: bool = False  # its open-ended search is not worth going on with, as things stand
    is_exhausted: bool = False  # its sampler has no more points
    outlook: Outlook = field(default_factory=lambda: Outlook(spent_runs=0.0))  # the latest of an open-ended search
    trials: list[Candidate] = field(default_factory=list)  # the first of each of its configurations, in order
    follows: bool = False  # its trial will first wait for another to train their common steps, and needs no slot
    completed: deque[CompletedRun] = field(default_factory=lambda: deque(maxlen=MAX_COMPLETED_RUNS))

    @property
    def left(self) -> int:
        """The number of configurations that the cell has yet to start, or that an open-ended one may start for now."""
        if self.is_exhausted:
            return 0
        return int(max(min(self.planned.size, self.allowed) - self.count, 0))

    @property
    def records(self) -> list[TrialRecord]:
        """The records of `trials`."""
        return [trial.record for trial in self.trials]

    def tell_sampler_of_progress(self, changed: Candidate, objectives: Sequence[Objective]) -> None:
        """Tell the sampler of a trial that has paused or ended, where it must choose points while most are paused.

        A trial that has not run to its end is valued by the completed ones. So each completed trial has all of those
        told anew, and what the sampler knows does not depend on the order of events.
        """
        self.tell_sampler(changed, objectives)
        if changed.record.state == "completed":
            for trial in self.trials:
                if trial.waiting or trial.record.state in ("pruned", "cancelled"):
                    self.tell_sampler(trial, objectives)

    def tell_sampler(self, trial: Candidate, objectives: Sequence[Objective]) -> None:
        """Tell the cell's sampler how a configuration's first trial has ended."""
        assert self.sampler
        point = trial.spec.point
        scored = score_trial(trial.record, objectives)
        lacks_constrained_value = scored.violation == UNMEASURED and has_finished(trial.record)
        if trial.record.state == "diverged":
            self.sampler.tell(point, (math.inf,) * len(objectives))
        elif trial.record.state == "failed" or lacks_constrained_value:
            self.sampler.tell(point, None)
        elif scored.breaks_constraints:
            self.sampler.tell(point, (self.sampler.loss_for_violation(scored.violation),) * len(objectives))
        else:
            self.sampler.tell(point, self._record_outcome(trial, scored, objectives))

    def _record_outcome(self, trial: Candidate, scored: ScoredTrial, objectives: Sequence[Objective]) -> Losses | None:
        """Return the losses to tell the sampler about a trial that has ended, and remember a completed one.

        A trial that stopped early has no final loss. It is given the worst of its own loss and the final losses of the
        completed runs that were ahead of it when it stopped. The result is None if the trial has no score.
        """
        if not scored.losses or not scored.may_win or len(objectives) > 1:
            return scored.losses
        loss = scored.losses[0]
        if trial.record.state == "completed":
            self.completed.append(CompletedRun(trial=trial, loss=loss))
        if scored.is_comparable_to_full_runs:
            return scored.losses

        worst_loss = loss
        for run in self.completed:
            loss_at_same_progress = run.trial.loss_at(trial.reached)
            if loss_at_same_progress is not None and loss_at_same_progress < loss:
                worst_loss = max(worst_loss, run.loss)
        return (worst_loss,)


@dataclass(eq=False)
class Scope:
    """The cells whose trials compete under one scheduler."""

    scheduler: Scheduler
    shape: int  # that of its first cell
    cells: list[CellState] = field(default_factory=list)
    open: deque[CellState] = field(default_factory=deque)  # the cells that may have more to start, in turn
    turns: int = 0  # how often it has started a configuration or continued a paused trial
    guide: Guide | None = None  # under `proxy`, where a scope is one cell

    @property
    def active_guide(self) -> Guide | None:
        """The guide, for as long as it chooses the trials in the scheduler's place."""
        return self.guide if self.guide and self.guide.steers else None

    @property
    def is_stopped(self) -> bool:
        """Whether it has open-ended searches, and all of them have stopped."""
        searches = [cell for cell in self.cells if cell.planned.cell.searched]
        return bool(searches) and all(cell.is_stopped for cell in searches)

    def order_by_count(self) -> None:
        """Give the next turn to the cell that has had the fewest, since open-ended cells leave `open` and come back."""
        open_cells = (cell for cell in self.cells if cell.left)
        self.open = deque(sorted(open_cells, key=lambda cell: (cell.shape, cell.count)))

    def next_cell(self) -> CellState | None:
        """Return the cell whose turn it is to start a configuration, and forget those that have none left."""
        while self.open and not self.open[0].left:
            self.open.popleft()
        return self.open[0] if self.open else None

    def pass_turn(self, cell: CellState) -> None:
        """Move a cell that has just had its turn from the front of `open` to the back, if it has more to start.

        It stays in front if the cell at the back needs other resources, so that worker groups are rarely replaced.
        """
        if cell.left and self.next_cell() is cell and self.open[-1].shape == cell.shape:
            self.open.rotate(-1)
