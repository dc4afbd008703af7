"""Says which queued trials may start now, and whether a new configuration may be added.

A "trunk" is a running trial that trains the first steps which several trials have in common. The others wait in the
queue until they can start from its checkpoint.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.search.budget.patience import Patience
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.cells import CellState, Scope
from orchestrator.search.layout import Layout
from orchestrator.search.replicate_schedule import ReplicateSchedule
from orchestrator.search.roster import Roster
from orchestrator.search.sharing.step_sharing import Sharing
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.spec.space import Cell
from orchestrator.spec.trials import TrialSpec

MAX_CELLS_TRIED = 100  # at most so many cells are tried, in looking for one that the budget can pay for
MAX_WAITING_FOR_TRUNKS = 512  # trials. It bounds the cost of working out anew who waits, after each event


@dataclass(kw_only=True, eq=False)
class Admission:
    """Applies the limits, the budget and the waits for shared steps to trials that want to start.

    The budget remembers each refusal, so the order of the checks matters.
    """

    roster: Roster
    layout: Layout
    sharing: Sharing
    budget: Budget
    patience: Patience
    replicates: ReplicateSchedule
    warm_start: WarmStartSources
    free_slots: Callable[[TrialSpec], int]  # gives the number of free slots for trials like this one

    def startable_trials(self) -> Iterator[Candidate]:
        """Yield the queued trials that wait for no trunk and that the budget can pay for, in the queue's order."""
        for trial in self.roster.ready:
            if trial.record.state == "running":  # an update is still pausing it
                continue
            if not self.sharing.waits(trial) and self.budget.lets_start(trial):
                yield trial

    def first_startable(self) -> Candidate | None:
        """Return the first queued trial that may start now, if there is one."""
        return next(self.startable_trials(), None)

    def may_add_configuration(self, example: TrialSpec) -> bool:
        """Tell whether the limits and the budget allow one more configuration like this one."""
        if self.roster.room() <= 0 or self.patience.is_out:
            return False
        return self.budget.lets_start(example, self.replicates.runs_to_pay_for)

    def too_many_wait(self) -> bool:
        """Tell whether so many trials wait for trunks that no more should be added.

        Waiting trials that a sampler drew count as if they filled the free slots. Otherwise the sampler would go on
        drawing points while the slots stay free, without any new result to learn from.
        """
        waiting = self.sharing.waiting()
        if len(waiting) >= MAX_WAITING_FOR_TRUNKS:
            return True
        drawn_by_sampler = [trial for trial in waiting if trial.spec.cell.searched]
        return bool(drawn_by_sampler) and len(drawn_by_sampler) >= self.free_slots(drawn_by_sampler[0].spec)

    def open_cell(self, scope: Scope) -> Cell | None:
        """Return the cell in which the scope may start a new configuration, or None if it may start none.

        Under a budget, a cell that cannot start moves to the back of `scope.open`, since the next may be cheaper. The
        cell that is returned is left at the front.
        """
        tries = min(len(scope.open), MAX_CELLS_TRIED) if self.budget else 1
        for _ in range(tries):
            cell = scope.next_cell()
            if cell and self.may_add_configuration(cell.planned.first) and not self._awaits_other_cells(cell):
                return cell.planned.cell
            if self.budget:
                scope.open.rotate(-1)
        return None

    def _awaits_other_cells(self, cell: CellState) -> bool:
        """Tell whether a cell under `share_cells` holds its last trial back, to try what the other cells find.

        It does so if that trial is the last of its whole scope, while a cell of another scope has more than one left.
        """
        is_last_of_scope = cell.left <= 1 and len(cell.scope.open) <= 1
        if not is_last_of_scope or not self.warm_start.shares(cell.planned.cell):
            return False
        return any(other.left > 1 and other.scope is not cell.scope for other in self.layout.cells.values())
