"""Defines what the planner asks of the guide of a cell that is searched with a proxy."""

from typing import Protocol

from orchestrator.core.records import Note
from orchestrator.search.outlook import Outlook
from orchestrator.search.schedulers.base import Decision
from orchestrator.spec.space import Cell


class Guide(Protocol):
    """Chooses a cell's points in its scheduler's place, and lets each trial run whole.

    The scheduler still sees every trial, so it can take over at any time.
    """

    @property
    def steers(self) -> bool:
        """Whether it still chooses the cell's trials."""

    def review(self) -> Note | None:
        """Return a note that must be stored before the next decision, if the results call for one."""

    def room(self) -> int:
        """Return how many more trials are worth starting before another result is in."""

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """Return the points that a free slot should try, or None to leave it free."""

    def outlook(self, cell: Cell) -> Outlook:
        """Return what the cell's search has spent in full runs, and what it may still gain."""
