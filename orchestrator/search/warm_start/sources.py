"""Lists what a cell's search can learn from: the sweeps in `search.learn_from`, and with `share_cells` the other cells.

Each of those is a "source", and a cell that serves as one is a "sibling". The "pilot" is the first cell that shares.
The models are imported on use, since a plan needs none of them.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.samplers.interface import Sampler
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import Spec

if TYPE_CHECKING:
    from orchestrator.search.warm_start.source_model import SourceModel
    from orchestrator.search.warm_start.surrogate import Surrogate

MAX_SIBLINGS = 3  # other cells that one cell learns from
MIN_SIBLING_RESULTS = 4  # trials with a report, before a cell is learned from
SIBLING_RADIUS = 50  # cells on either side in the grid's order, among which siblings are looked for


class EarlierSweep(NamedTuple):
    """The results of a sweep that `search.learn_from` names."""

    name: str
    recipe: str | None
    records: list[TrialRecord]
    objective: Objective  # this sweep's if its trials report that metric, and else its own


class _FittedSource(NamedTuple):
    version: int  # this changes whenever the source's records do
    model: "SourceModel | None"


class WarmStartSources:
    """Gives each searched cell the models of its sources, and keeps them up to date."""

    def __init__(self, spec: Spec, earlier: Sequence[EarlierSweep]) -> None:
        self._settings = spec.settings
        self._first_trials = {planned.cell: planned.first for planned in spec.cells if planned.cell.searched}
        self._earlier = earlier if self._first_trials else ()
        search = spec.settings.search
        cells_share = search.share_cells and search.kind is not None and search.kind.learns
        self._sharing_cells = list(self._first_trials) if cells_share else []
        self._cell_index = {cell: index for index, cell in enumerate(self._sharing_cells)}
        self._records_by_cell: dict[Cell, list[TrialRecord]] = {}
        self._fitted: dict[int | Cell, _FittedSource] = {}  # by an earlier sweep's index, or by a sibling cell
        self._surrogates: dict[Cell, Surrogate] = {}

    def add(self, trial: Candidate) -> None:
        """Let other cells learn from this trial, as its record grows."""
        self._records_by_cell.setdefault(trial.spec.cell, []).append(trial.record)

    def shares(self, cell: Cell) -> bool:
        """Tell whether the cell shares its results with at least one other."""
        return len(self._sharing_cells) > 1 and cell in self._cell_index

    def is_pilot(self, cells: Sequence[Cell]) -> bool:
        """Tell whether a scheduler's cells consist of the pilot alone, which runs ahead of the other cells.

        The others can then learn from its results from their start. There is no pilot under `limits.patience`, which
        might run out before the other cells have started.
        """
        if self._settings.limits.patience or len(self._sharing_cells) < 2:
            return False
        return list(cells) == self._sharing_cells[:1]

    def seed(self, cell: Cell) -> str:
        """Return the cell's seed. Cells that share results get different ones, so that they try different points."""
        return f"{self._settings.search.seed} {self._cell_index.get(cell, 0)}"

    def models_for(self, cells: Sequence[Cell]) -> "list[SourceModel]":
        """Return the models of the sources for one search over these cells.

        Only a search of a single cell has siblings, since several cells in one search share their results already.
        """
        models = [
            self._model(index, sweep.records, sweep.objective, version=0) for index, sweep in enumerate(self._earlier)
        ]
        if len(cells) == 1 and cells[0] in self._cell_index:
            for sibling in self._siblings(cells[0]):
                records = self._records_by_cell[sibling]
                version = sum(record.count for record in records)
                models.append(self._model(sibling, records, self._settings.objective[0], version))
        return [model for model in models if model]

    def _siblings(self, cell: Cell) -> list[Cell]:
        """Return the cells with enough results for this one to learn from: the pilot, and the nearest in the grid."""
        index = self._cell_index[cell]
        nearby = self._sharing_cells[max(index - SIBLING_RADIUS, 0) : index + SIBLING_RADIUS]
        nearby.sort(key=lambda other: abs(self._cell_index[other] - index))
        pilot_first = dict.fromkeys([self._sharing_cells[0], *nearby])
        siblings = [other for other in pilot_first if other is not cell and self._has_enough_results(other)]
        return siblings[:MAX_SIBLINGS]

    def _has_enough_results(self, cell: Cell) -> bool:
        reported = [record for record in self._records_by_cell.get(cell, ()) if record.reports]
        return len(reported) >= MIN_SIBLING_RESULTS

    def _model(
        self, key: int | Cell, records: list[TrialRecord], objective: Objective, version: int
    ) -> "SourceModel | None":
        """Return the model of one source, which is fitted again only when its version has changed."""
        from orchestrator.search.warm_start.source_model import fit_source_model

        if key not in self._fitted or self._fitted[key].version != version:
            model = fit_source_model(records, objective, self._first_trials)
            self._fitted[key] = _FittedSource(version=version, model=model)
        return self._fitted[key].model

    def suggestions(self, cell: Cell, sampler: Sampler, is_last_trial: bool) -> list[Point]:
        """Return points to try ahead of the sampler's own, for as long as the cell's results bear the sources out."""
        if not self.shares(cell) and not self.models_for([cell]):
            return []
        from orchestrator.search.warm_start.guidance import guide_sampler
        from orchestrator.search.warm_start.surrogate import Surrogate

        if cell not in self._surrogates:
            self._surrogates[cell] = Surrogate([cell], self)
        generator = random.Random(f"{self.seed(cell)} {len(sampler.points)}")
        tries_winners = is_last_trial and self.shares(cell)
        return guide_sampler(self._surrogates[cell], sampler, generator, tries_winners)
