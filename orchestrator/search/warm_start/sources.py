"""What a cell's search can learn from: the sweeps in `search.learn_from`, and with `share_cells` the other cells.

The models are imported on use, since a plan needs none of them.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.samplers.base import Sampler
from orchestrator.search.schedulers.base import Candidate
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import Spec

if TYPE_CHECKING:
    from orchestrator.search.warm_start.source_model import Source
    from orchestrator.search.warm_start.surrogate import Surrogate

MOST_SIBLINGS, LEAST_RESULTS = 3, 4
NEIGHBOURS = 50  # cells on either side, among which siblings are looked for


class Earlier(NamedTuple):
    name: str
    recipe: str | None
    records: list[TrialRecord]
    objective: Objective  # this sweep's if it has that metric, and else its own


class Sources:
    def __init__(self, spec: Spec, earlier: Sequence[Earlier]) -> None:
        search, searched = spec.settings.search, [x for x in spec.cells if x.cell.searched]
        self.spec, self._earlier = spec, earlier if searched else ()
        self._firsts = {planned.cell: planned.first for planned in searched}
        self._cells = list(self._firsts) if search.share_cells and search.kind and search.kind.learns else []
        self._order = {cell: at for at, cell in enumerate(self._cells)}
        self._records: dict[Cell, list[TrialRecord]] = {}
        self._models: dict[object, tuple[int, Source | None]] = {}
        self._surrogates: dict[Cell, Surrogate] = {}

    def add(self, trial: Candidate) -> None:
        self._records.setdefault(trial.spec.cell, []).append(trial.record)

    def is_pilot(self, cells: Sequence[Cell]) -> bool:
        """The first cell goes ahead, so that not every one pays for a blind start. Patience might end there."""
        return not self.spec.settings.limits.patience and len(self._cells) > 1 and list(cells) == self._cells[:1]

    def shares(self, cell: Cell) -> bool:
        return len(self._cells) > 1 and cell in self._order

    def seed(self, cell: Cell) -> str:
        """Cells that share draw different points, or they would have nothing to tell each other."""
        return f"{self.spec.settings.search.seed} {self._order.get(cell, 0)}"

    def of(self, cells: Sequence[Cell]) -> "list[Source]":
        """For one model of these cells. Several in one model share their results already."""
        found = [self._model(at, x.records, x.objective, 0) for at, x in enumerate(self._earlier)]
        for cell in self._siblings(cells[0]) if len(cells) == 1 and cells[0] in self._order else ():
            version = sum(record.count for record in self._records[cell])
            found.append(self._model(cell, self._records[cell], self.spec.settings.objective[0], version))
        return [source for source in found if source]

    def _siblings(self, cell: Cell) -> list[Cell]:
        """The pilot, and then the nearest in the grid's order."""
        at = self._order[cell]
        near = sorted(self._cells[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS], key=lambda x: abs(self._order[x] - at))
        others = (x for x in dict.fromkeys([self._cells[0], *near]) if x is not cell)
        scored = [x for x in others if sum(bool(own.reports) for own in self._records.get(x, ())) >= LEAST_RESULTS]
        return scored[:MOST_SIBLINGS]

    def _model(self, key: object, records: list[TrialRecord], objective: Objective, version: int) -> "Source | None":
        from orchestrator.search.warm_start import source_model

        if self._models.get(key, [None])[0] != version:
            self._models[key] = version, source_model.fit(records, objective, self._firsts)
        return self._models[key][1]

    def suggestions(self, cell: Cell, sampler: Sampler, last: bool) -> list[Point]:
        """To try ahead of the sampler's own, for as long as the sources are borne out."""
        if not (self.shares(cell) or self.of([cell])):
            return []
        from orchestrator.search.warm_start.surrogate import Surrogate, guide

        if cell not in self._surrogates:
            self._surrogates[cell] = Surrogate([cell], self)
        generator = random.Random(f"{self.seed(cell)} {len(sampler.points)}")
        return guide(self._surrogates[cell], cell, sampler, generator, last and self.shares(cell))
