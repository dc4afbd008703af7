"""Applies the rule in `stopping` to the cells of a running sweep, and stores where their searches have stopped."""

import math
from collections.abc import Callable

from orchestrator.core.history import History
from orchestrator.core.records import Note, Record, SearchStop
from orchestrator.search import stopping
from orchestrator.search.candidate import Candidate
from orchestrator.search.cells import CellState, Scope
from orchestrator.search.layout import Layout
from orchestrator.spec.methods import SEARCH_RUNS
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import Spec


class CellStops:
    """Says how many more configurations each open-ended cell may start, and asks again whenever its scope changes.

    So a cell that has stopped may open again when the result of a running trial comes in. A stop becomes lasting only
    when the whole search is wound up.

    Attributes:
        stops: The stop of each cell that had one when the search was last wound up.
    """

    def __init__(self, spec: Spec, history: History, layout: Layout, emit: Callable[[Record], None]) -> None:
        self.stops: dict[Cell, SearchStop] = {}
        self._spec = spec
        self._history = history
        self._layout = layout
        self._emit = emit
        self._changed: dict[Scope, None] = {}  # an ordered set
        self._is_changed_since_stored = True
        self.note_change_of_all()

    def note_change(self, trial: Candidate) -> None:
        """Note that a trial has joined the sweep, made a report or changed its state."""
        scope = self._layout.cells[trial.spec.cell].scope
        if scope.scheduler.open_ended and not trial.repeat:
            self._changed[scope] = None

    def note_change_of_all(self) -> None:
        """Note that any trial may have another score now."""
        self._changed = dict.fromkeys(scope for scope in self._layout.scopes if scope.scheduler.open_ended)

    def review(self) -> None:
        """Decide anew for the cells of each scope in which something has changed."""
        for scope in self._changed:
            for cell in scope.cells:
                if cell.planned.cell.searched:
                    self._review_cell(cell)
            scope.order_by_count()
            self._is_changed_since_stored = True
        self._changed = {}

    def _review_cell(self, cell: CellState) -> None:
        """Take the cell's outlook, and allow it as many configurations as it has whole runs left.

        The points of `search.start` are drawn first, and are allowed whatever the outlook is. Under a proxy, the
        guide says how many full runs are worth starting at once.
        """
        guide = cell.scope.active_guide
        standing_stop = self._standing_stop(cell)
        if standing_stop:
            cell.outlook = stopping.outlook_at(standing_stop)
        elif cell.trials:
            cell.outlook = (guide or cell.scope.scheduler).outlook(cell.planned.cell)
        if standing_stop or stopping.reason_to_stop(cell.outlook, self._spec.settings.search.tolerance):
            untried_starts = cell.planned.count_untried_starts(trial.spec for trial in cell.trials)
            cell.is_stopped = not untried_starts
            self._layout.allow(cell, untried_starts)
        else:
            cell.is_stopped = False
            self._layout.allow(cell, guide.room() if guide else math.ceil(SEARCH_RUNS - cell.outlook.spent_runs))

    def _standing_stop(self, cell: CellState) -> SearchStop | None:
        return stopping.standing_stop(self._spec, self._history, cell.planned.cell, cell.records)

    def store(self) -> None:
        """Write each new stop to the ledger, once nothing runs. This must precede pruning the paused trials."""
        self.review()
        if not self._is_changed_since_stored or not self._spec.open_ended:
            return
        self._is_changed_since_stored = False
        self.stops = {}
        for cell in self._layout.cells.values():
            stop = self._standing_stop(cell)
            if stop is None:
                stop = self._new_stop(cell)
                if stop:
                    self._emit(Note(id=stop["trial"], facts={stopping.STOP_NOTE: stop}))
            if stop:
                self.stops[cell.planned.cell] = stop

    def _new_stop(self, cell: CellState) -> SearchStop | None:
        """Return the stop that a cell has come to, or None if it ended for another cause, such as a limit.

        A cell that has run all its points to their ends has not stopped, since nothing is left that it could do.
        """
        has_untried_points = not cell.is_exhausted and len(cell.trials) < cell.planned.points
        has_work_left = has_untried_points or any(trial.waiting for trial in cell.trials)
        if not cell.planned.cell.searched or not has_work_left:
            return None
        reason = stopping.reason_to_stop(cell.outlook, self._spec.settings.search.tolerance)
        if reason is None and has_untried_points and len(cell.trials) >= cell.planned.size:
            reason = "compute"
        if reason is None:
            return None
        return stopping.new_stop(self._spec, cell.planned.cell, cell.records, cell.outlook, reason)
