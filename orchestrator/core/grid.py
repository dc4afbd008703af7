"""Says in which cell and in which block of a sweep's grid a trial lies, and whether it belongs to the baseline.

A cell is one combination of the values of the grid axes. A block is one combination of the values of the axes under
`blocks`, which stand for different problems, such as data sets. A method is what cells of different blocks have in
common: their values on the other grid axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.core.records import Definition
from orchestrator.core.stored_axes import Dimension, dimensions
from orchestrator.core.values import canonical_json, exact_json, flatten


@dataclass(frozen=True, eq=False)
class Grid:
    """The axes of a sweep, with its `blocks` and its `baseline`."""

    space: Mapping[str, Any] = field(default_factory=dict)  # as a spec writes it
    blocks: Sequence[str] = ()
    baseline: Mapping[str, Any] = field(default_factory=dict)  # by dotted key

    @property
    def compares_cells(self) -> bool:
        """Whether the winner of every cell is part of the answer, and not only that of the best cell."""
        return bool(self.blocks or self.baseline)

    @cached_property
    def _axes(self) -> list[Dimension]:
        return list(dimensions(self.space))

    @cached_property
    def _grid_axes(self) -> list[Dimension]:
        return [axis for axis in self._axes if axis.makes_cells and axis.varies]

    @cached_property
    def baseline_is_tuned(self) -> bool:
        """Whether the baseline names only grid axes, and so is a cell with a search, not one configuration."""
        return self.baseline.keys() <= {axis.key for axis in self._axes if axis.makes_cells}

    def block_values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return a trial's values for the axes under `blocks`."""
        return {key: params[key] for key in self.blocks if key in params}

    def block_of(self, trial: Definition) -> str:
        """Return a text that is the same for the trials of one block."""
        return exact_json(self.block_values(trial.params))

    def cell_values(self, trial: Definition) -> dict[str, Any]:
        """Return the values that tell a trial's cell from the others."""
        values = {axis.key: trial.params[axis.key] for axis in self._grid_axes if axis.applies(trial.params)}
        return values | dict(self.baseline) if self.is_baseline(trial) else values

    def cell_of(self, trial: Definition) -> str:
        """Return a text that is the same for the trials of one cell."""
        return exact_json(self.cell_values(trial))

    def method_values(self, trial: Definition) -> dict[str, Any]:
        """Return the values of a trial's cell, without those of its block."""
        return {key: value for key, value in self.cell_values(trial).items() if key not in self.blocks}

    def is_baseline(self, trial: Definition) -> bool:
        """Tell whether a trial has all the baseline's values, and no searched value that the baseline lacks."""
        if not self.baseline:
            return False
        values = trial.params
        if not self.baseline.keys() <= values.keys():
            values = flatten(trial.config) | values
        if any(canonical_json(values.get(key)) != canonical_json(value) for key, value in self.baseline.items()):
            return False
        if self.baseline_is_tuned:
            return True
        searched_axes = (axis for axis in self._axes if not axis.makes_cells and axis.key not in self.baseline)
        return not any(axis.applies(trial.params) for axis in searched_axes)
