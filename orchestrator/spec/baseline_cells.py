"""Finds the cells that a spec's `baseline` stands for, which its space may lack."""

from collections.abc import Iterator

from orchestrator.core.config import did_you_mean
from orchestrator.core.values import canonical_json, is_within, to_plain
from orchestrator.spec.axes import Grid, Setting, Variants
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.settings import is_steering
from orchestrator.spec.space import Branches, Cell, expand, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import defaults_of
from orchestrator.spec.validation import Context


class BaselineCells:
    """Makes a cell with the baseline's values out of each of the grid's cells that is most like the baseline.

    A baseline that names only grid axes keeps the search of its cell. Any other is one configuration, in which the
    searched axes that it does not name have the values that the spec or the recipe gives them outside `space`.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._document = spec.document
        self._values = spec.settings.baseline
        self._context = Context(settings=spec.document.settings, fallback=spec.document.origin)

    def __iter__(self) -> Iterator[Cell]:
        """Yield the cells that the grid lacks, and note what is wrong with the baseline as the document's problems."""
        if not self._values or not self._has_valid_keys():
            return
        cells = list(expand(self._document.space))
        for key in self._values:
            cells = [cell for cell in cells if self._has_value(cell, key)] or cells
        for cell in cells:
            if not all(self._has_value(cell, key) for key in self._values):
                yield self._with_baseline_values(cell)

    def _refuse(self, message: str) -> None:
        self._document.problems.append(self._context.problem("baseline", message))

    def _has_valid_keys(self) -> bool:
        problem_count = len(self._document.problems)
        builder = self._spec.builder
        recipe = self._spec.recipe
        known = {*builder.base, *builder.axes, *defaults_of(recipe)}
        for key in self._values:
            may_be_unlisted = is_within(key, "params") and recipe.has_own_defaults
            if is_steering(key) or key in ("seed", "fold", "folds"):
                self._refuse(f"baseline names {key}, which is the same for the baseline as for the other cells.")
            elif key not in known and not may_be_unlisted and is_within(key, "params"):
                self._refuse(f"baseline names {key}, which is not among the params.{did_you_mean(key, known)}")
            elif key not in known and f"params.{key}" in known:
                self._refuse(f"baseline names {key}, which is not a key. Did you mean params.{key}?")
        for _, key, axis in walk(self._document.space):
            if isinstance(axis, Variants) and key in self._values and self._values[key] not in list(axis.spaces):
                self._refuse(f"baseline.{key} is {self._values[key]}, but its variants are {', '.join(axis.spaces)}.")
            elif isinstance(axis, Grid) and key in self._values:
                self._check_grid_value(key, [to_plain(option.value) for option in axis.options])
        return len(self._document.problems) == problem_count

    def _check_grid_value(self, key: str, listed: list[object]) -> None:
        """Refuse a value that the grid lacks, if it seems to be a mistake for one that the grid has."""
        value = self._values[key]
        if value in listed:
            return
        if isinstance(value, list) and not any(isinstance(option, list) for option in listed):
            self._refuse(f"baseline.{key} is a list, but a baseline has one value for each key.")
        elif isinstance(value, str):
            hint = did_you_mean(value, [option for option in listed if isinstance(option, str)])
            if hint:
                self._refuse(f"baseline.{key} is {value}, which its axis lacks.{hint} Otherwise add it to the axis.")

    def _has_value(self, cell: Cell, key: str) -> bool:
        setting = cell.fixed.get(key)
        return setting is not None and canonical_json(to_plain(setting.value)) == canonical_json(self._values[key])

    def _with_baseline_values(self, cell: Cell) -> Cell:
        for key, axis in cell.searched.items():
            if isinstance(axis, Branches) and key in self._values:
                names = [option.value for option in axis.choice.options]
                index = names.index(self._values[key])
                cell |= Cell(fixed={key: axis.choice.options[index]}, labels=frozenset([key])) | axis.cells[index]
        origin = self._context.origin_of("baseline") or self._document.origin
        cell |= Cell(fixed={key: Setting(escape(value), origin) for key, value in self._values.items()})
        if self._spec.replicates.grid.baseline_is_tuned:
            return cell
        recipe = self._spec.recipe
        for key in cell.searched:
            has_value = key in self._spec.builder.base or key in defaults_of(recipe) or recipe.has_own_defaults
            if not has_value:
                self._refuse(f"baseline is one configuration, so it needs a value for the searched axis {key}.")
        return Cell(fixed=cell.fixed, labels=cell.labels)
