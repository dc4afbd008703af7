"""Lays a spec's cells out into scheduler scopes, and counts what each cell has yet to start."""

from collections import Counter
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.core.scoring.objective import constraints_of
from orchestrator.search import schedulers
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.cells import CellState, Scope
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.search.schedulers.base import Scheduler
from orchestrator.search.schedulers.in_order import JudgedInOrder, needs_judging_anew
from orchestrator.search.sharing.step_sharing import Sharing
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.spec import methods
from orchestrator.spec.settings import Resources
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec


class _WorkerNeeds(NamedTuple):
    """What two trials must agree in to run on the same worker group."""

    resources: Resources
    imported_files: tuple[str, ...]


class Layout:
    """The cells of a sweep, each with its sampler and the scope in which it competes.

    A "scope" is the set of cells whose trials compete under one scheduler: a single cell, a block, or all of them.
    A "shape" is a number that is the same for cells whose trials can run on the same worker group.

    Attributes:
        examples: One trial of each shape, by shape.
        unstarted: The number of configurations of each shape that have yet to start and would need a slot at once.
        pauses: Whether the schedulers may pause trials and continue them later.
    """

    def __init__(
        self,
        spec: Spec,
        history: History,
        make_sampler: MakeSampler,
        sharing: Sharing,
        budget: Budget,
        warm_start: WarmStartSources,
    ) -> None:
        self._spec = spec
        self._sharing = sharing
        kind = spec.settings.scheduler.kind
        self._judges_in_order = kind.prunes and not kind.pauses and needs_judging_anew(history)
        if constraints_of(spec.settings.objective):  # a replay would judge trials by rivals that break them
            self._judges_in_order = False
        self._shapes: list[_WorkerNeeds] = []
        self.cells: dict[Cell, CellState] = {}
        self.scopes: list[Scope] = []
        self.examples: list[TrialSpec] = []
        self.unstarted: Counter[int] = Counter()

        scope_of: dict[Cell, Scope] = {}
        for competing in _competing_cells(spec):
            self.scopes.append(
                Scope(scheduler=self._new_scheduler(competing), shape=self._shape_of(competing[0].first))
            )
            scope_of |= {planned.cell: self.scopes[-1] for planned in competing}
        for planned in spec.cells:
            self._add_cell(planned, scope_of[planned.cell], make_sampler)
        # Cells take their turns by shape, so that worker groups rarely have to be replaced.
        for cell in sorted(self.cells.values(), key=lambda cell: cell.shape):
            cell.scope.cells.append(cell)
            cell.scope.open.append(cell)
        for scope in self.scopes:
            scope.scheduler.join(budget, 1 / len(self.scopes), warm_start)
        if spec.ladder.guides_search:
            self._add_guides(history, budget)
        self.pauses = any(scope.scheduler.pauses for scope in self.scopes)

    def _add_guides(self, history: History, budget: Budget) -> None:
        """Have each searched cell follow what the rungs of the proxy have found."""
        from orchestrator.search.proxy.full_size_guide import FullSizeGuide  # these need NumPy and SciPy
        from orchestrator.search.proxy.rung_guide import RungGuide

        for cell in self.cells.values():
            if cell.sampler and self._spec.ladder.own_rung:
                cell.scope.guide = RungGuide(self._spec, cell.planned, cell.trials, budget)
            elif cell.sampler:
                cell.scope.guide = FullSizeGuide(self._spec, cell.planned, cell.trials, history)

    def _add_cell(self, planned: PlannedCell, scope: Scope, make_sampler: MakeSampler) -> None:
        settings = self._spec.settings
        shape = self._shape_of(planned.first)
        sampler = make_sampler(planned.cell, settings) if planned.cell.searched else None
        self.cells[planned.cell] = CellState(planned=planned, shape=shape, scope=scope, sampler=sampler)
        self.unstarted[shape] += planned.size
        self._sharing.expect(planned.first, more=True)

    def _shape_of(self, trial: TrialSpec) -> int:
        """Return the trial's shape, giving it a new one if no earlier trial has the same needs."""
        needs = _WorkerNeeds(resources=trial.resources, imported_files=trial.imported_files)
        if needs not in self._shapes:
            self._shapes.append(needs)
            self.examples.append(trial)
        return self._shapes.index(needs)

    def _new_scheduler(self, competing: list[PlannedCell]) -> Scheduler:
        settings = self._spec.settings
        is_searched = any(planned.cell.searched for planned in competing)
        # The default scheduler is for searches, so a plain cell beside them runs whole.
        options = settings.scheduler if is_searched or settings.scheduler.is_written else methods.Scheduler(name="none")
        scheduler = schedulers.load(options)(
            options=options,
            seed=settings.search.seed,
            end=1.0 if self._spec.recipe.knows_run_length else None,
            size=sum(planned.size for planned in competing),
            cells=[planned.cell for planned in competing],
        )
        if self._judges_in_order:
            scheduler = JudgedInOrder(scheduler)
        scheduler.open_ended = is_searched and settings.is_open_ended
        return scheduler

    def scheduler(self, trial: Candidate) -> Scheduler:
        """Return the scheduler under which the trial competes."""
        return self.cells[trial.spec.cell].scope.scheduler

    def scopes_in_turn(self) -> list[Scope]:
        """Return the scopes in the order in which a free slot is offered to them.

        Within a shape, a scope that asks to go first does, and then come those that have had the fewest turns.
        """
        return sorted(self.scopes, key=lambda scope: (scope.shape, not scope.scheduler.goes_first(), scope.turns))

    def count_configuration(self, cell: CellState) -> None:
        """Note that one more of a cell's configurations has started."""
        left_before = cell.left
        cell.count += 1
        self._recount(cell, left_before)

    def exhaust(self, cell: CellState) -> None:
        """Note that a cell has no further configuration to start."""
        left_before = cell.left
        cell.is_exhausted = True
        self._recount(cell, left_before)

    def allow(self, cell: CellState, amount: int) -> None:
        """Let an open-ended cell start so many more configurations, within its size."""
        left_before = cell.left
        cell.allowed = cell.count + amount
        if cell.left != left_before:
            self._recount(cell, left_before)

    def _recount(self, cell: CellState, left_before: int) -> None:
        if not cell.follows:
            self.unstarted[cell.shape] += cell.left - left_before
        self._sharing.expect(cell.planned.first, more=cell.left > 0)

    def mark_followers(self) -> None:
        """Mark the cells whose trial will first wait for another's steps, and take them out of `unstarted`.

        Such a trial needs no slot when it joins the sweep, so no worker group should be started for it yet.
        """
        for cell in self.cells.values():
            if cell.left and self._will_follow(cell.planned):
                cell.follows = True
                self.unstarted[cell.shape] -= cell.left

    def _will_follow(self, planned: PlannedCell) -> bool:
        """Tell whether a grid cell's trial has first steps in common with an earlier grid trial that has yet to start.

        Only the first such trial of its lineage (the trials that begin alike) is compared. That one follows nobody.
        """
        trial = planned.first
        if not trial.root or planned.cell.searched:
            return False
        coming = self._sharing.lineages[trial.root].coming
        first_to_come = next(iter(coming.values()), trial)
        if first_to_come is trial or first_to_come.cell.searched:
            return False
        return trial.trajectory().common(first_to_come.trajectory()) > 0


def _competing_cells(spec: Spec) -> list[list[PlannedCell]]:
    """Return the cells of each scope. Every cell that is compared with a baseline needs a winner of its own."""
    if spec.settings.baseline or spec.ladder.guides_search or spec.settings.scheduler.by_cell(spec.searched):
        return [[planned] for planned in spec.cells]
    cells_by_block: dict[str, list[PlannedCell]] = {}
    for planned in spec.cells:
        cells_by_block.setdefault(spec.block_of(planned), []).append(planned)
    return list(cells_by_block.values())
