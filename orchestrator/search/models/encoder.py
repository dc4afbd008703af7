"""Encodes the points of a search as rows in the unit cube, for the Gaussian process."""

from collections.abc import Sequence
from typing import Any

import numpy

from orchestrator.core.values import canonical_json, is_number
from orchestrator.search.models.columns import MAX_OPTIONS, MISSING_POSITION, ONE_HOT_VALUE, Array
from orchestrator.spec.axes import Choice
from orchestrator.spec.space import Cell, Point


class Encoder:
    """Gives the points of one or more cells the same columns: a zero, the grid values, and the searched values.

    Listed numbers keep their order in one column, and other options each have a column of their own.

    Attributes:
        width: The number of columns.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._axes = {name: axis for cell in cells for name, axis in cell.dimensions().items()}
        grid_values: dict[str, list[Any]] = {}
        for cell in cells:
            for key, setting in cell.fixed.items():
                grid_values.setdefault(key, []).append(setting.value)
        self._grid_codes = {key: _encode_options(values) for key, values in grid_values.items()}

        self._choice_codes: dict[str, list[list[float]]] = {}  # for each choice, by the index of its option
        for name, axis in self._axes.items():
            if isinstance(axis, Choice):
                values = [option.value for option in axis.options]
                codes = _encode_options(values)
                self._choice_codes[name] = [codes[canonical_json(value)] for value in values]
        self.width = len(self.rows(cells[0], [{}])[0])

    def rows(self, cell: Cell, points: Sequence[Point]) -> Array:
        """Return a row for each of the cell's points. An axis that a point lacks lies in the middle."""
        cell_columns = [0.0, *self._encode_grid_values(cell)]
        rows = []
        for point in points:
            row = list(cell_columns)
            for name in self._axes:
                row.extend(self._encode_searched_value(name, point))
            rows.append(row)
        return numpy.array(rows)

    def _encode_grid_values(self, cell: Cell) -> list[float]:
        columns: list[float] = []
        for key, codes in self._grid_codes.items():
            if key in cell.fixed:
                columns.extend(codes[canonical_json(cell.fixed[key].value)])
            else:
                any_code = next(iter(codes.values()))
                columns.extend([MISSING_POSITION] * len(any_code))
        return columns

    def _encode_searched_value(self, name: str, point: Point) -> list[float]:
        axis = self._axes[name]
        if not isinstance(axis, Choice):
            position = axis.position(point.get(name))
            return [MISSING_POSITION if position is None else position]
        codes = self._choice_codes[name]
        if name in point and point[name] < len(codes):  # in another cell, a choice of this name may be longer
            return codes[point[name]]
        return [MISSING_POSITION] * len(codes[0])


def _encode_options(values: list[Any]) -> dict[str, list[float]]:
    """Return the columns for each distinct value, by its JSON.

    Numbers, a single value and very many values are spaced evenly in one column. Others are encoded one-hot.
    """
    distinct = {canonical_json(value): value for value in values}
    fits_one_column = len(distinct) > MAX_OPTIONS or len(distinct) == 1 or all(map(is_number, distinct.values()))
    if not fits_one_column:
        return {name: [ONE_HOT_VALUE if other == name else 0.0 for other in distinct] for name in distinct}
    ordered = sorted(distinct, key=lambda name: distinct[name] if is_number(distinct[name]) else 0)
    last_index = max(len(ordered) - 1, 1)
    return {name: [index / last_index] for index, name in enumerate(ordered)}
