"""Says how far the search of each cell has come in the store, and how many configurations it will have."""

from collections.abc import Collection, Iterable

from orchestrator.core.history import History
from orchestrator.search.stopping import standing_stop
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec


class StoredSearches:
    """The stored configurations of each cell, and the open-ended searches whose stored stops still stand."""

    def __init__(self, spec: Spec, history: History, trials: Iterable[TrialSpec], reruns: Collection[str] = ()) -> None:
        """`trials` include the first of each stored configuration, in order. `reruns` are about to start again."""
        self._spec = spec
        self._first_trials: dict[Cell, list[TrialSpec]] = {}
        for trial in trials:
            if not spec.replicates.position_of(trial):
                self._first_trials.setdefault(trial.cell, []).append(trial)
        self._stopped: set[Cell] = set()
        for planned in spec.cells if spec.open_ended else ():
            first_trials = self._first_trials.get(planned.cell, [])
            records = [history.trials[trial.id] for trial in first_trials if trial.id in history.trials]
            has_reruns = any(record.id in reruns for record in records)
            if not has_reruns and standing_stop(spec, history, planned.cell, records):
                self._stopped.add(planned.cell)

    def count(self, planned: PlannedCell) -> int:
        """Return how many configurations the store has of a cell."""
        return len(self._first_trials.get(planned.cell, ()))

    def has_stopped(self, planned: PlannedCell) -> bool:
        """Tell whether a cell's open-ended search has stopped, and a run would leave it so."""
        return planned.cell in self._stopped

    def goes_on(self, planned: PlannedCell) -> bool:
        """Tell whether a run would search further in a cell, unless a limit keeps it from that."""
        if self._spec.open_ended:
            return not self.has_stopped(planned)
        return self.count(planned) < planned.size

    def unstarted(self, planned: PlannedCell) -> int:
        """Return how many configurations a cell has yet to start.

        An open-ended search cannot know that. It counts as its nominal size, or beyond that as one more than it has.
        """
        count = self.count(planned)
        if self.has_stopped(planned):
            return planned.count_untried_starts(self._first_trials[planned.cell])
        return max(min(max(planned.nominal_size, count + 1), planned.size) - count, 0)

    @property
    def is_open(self) -> bool:
        """Whether an open-ended search has configurations left that it may start."""
        return self._spec.open_ended and any(
            self.unstarted(planned) for planned in self._spec.cells if planned.cell.searched
        )

    @property
    def surplus(self) -> int:
        """The number of stored configurations beyond what the cells now ask for."""
        return sum(max(self.count(planned) - planned.size, 0) for planned in self._spec.cells)

    @property
    def total(self) -> int:
        """The number of configurations that the sweep is taken to have in the end, without the surplus."""
        return sum(self.count(planned) + self.unstarted(planned) for planned in self._spec.cells) - self.surplus
