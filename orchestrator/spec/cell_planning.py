"""Plans a spec's cells by building sample trials in each, which also finds the mistakes that only a trial shows.

A cell is one combination of the grid axes' values. A plain cell has no searched axis, and so only one configuration. In
a searched cell, a point is one choice of values for the searched axes.
"""

import itertools
import random
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.values import to_plain
from orchestrator.spec import recommended_search
from orchestrator.spec.baseline_cells import BaselineCells
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.recommended_search import ResolvedCell
from orchestrator.spec.space import Cell, Point, at_middle, at_random, count_cells, expand
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trial_builder import TrialBuilder
from orchestrator.spec.trials import Notice, TrialSpec
from orchestrator.spec.validation import Context

MAX_DRAWS_FOR_START = 2000  # random points that are tried for one that `where` allows
MAX_DRAWS_FOR_PROBE = 20  # the same for each probe, which fixes one axis at an end of its range or at one option
MAX_COUNTED_POINTS = 2000  # a finite search up to this size can be counted point by point
MAX_REPORTED_TRIALS = 10_000  # the mistakes of any further invalid trials are not kept


class TooManyTrials(Exception):
    """The space has more trials than a sweep may have. `count` is how many it has at least."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


@dataclass
class TrialSurvey:
    """What the sample trials have shown, for the checks of the whole sweep."""

    invalid_trials: int = 0
    notices: dict[Notice, None] = field(default_factory=dict)  # an ordered set
    active_keys: set[str] = field(default_factory=set)  # the axes that have an effect in some trial
    placed_params: set[str] = field(default_factory=set)  # the keys and sections that some trial's program is given
    reported_metrics: set[frozenset[str] | None] = field(default_factory=set)  # None where they cannot be known
    used_starts: set[int] = field(default_factory=set)  # the indices of the points of `search.start` that fit a cell
    trials_by_output: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # ids, by key and output folder


class _CellPlan(NamedTuple):
    """A planned cell, and the ids of its sample trials. Two cells with the same signature run the same trials."""

    planned: PlannedCell
    signature: Hashable


class CellPlanner:
    """Fills `spec.cells`, by building the one trial of each plain cell and sample trials of each searched cell."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._document = spec.document
        self._search = spec.settings.search
        self._survey = TrialSurvey()
        # A rung of a proxy must search the very axes of the full size, so it takes the priors of that.
        self._builder_for_priors = spec.builder
        if spec.document.full_size:
            name = spec.settings.name
            self._builder_for_priors = TrialBuilder(spec.document.full_size, spec.recipe, name, spec.builder.finder)

    def plan(self) -> TrialSurvey:
        """Add each distinct cell that has a valid trial to the spec. Raises TooManyTrials as soon as that is sure."""
        spec = self._spec
        cell_count = count_cells(self._document.space)
        if cell_count > MAX_TRIALS:
            raise TooManyTrials(cell_count)
        trials_per_configuration = spec.replicates.certain_count
        signatures: set[Hashable] = set()
        trial_count = 0
        for cell in itertools.chain(BaselineCells(spec), expand(self._document.space)):
            plan = self._plan_cell(cell)
            if plan is None or plan.signature in signatures:
                continue
            signatures.add(plan.signature)
            spec.cells.append(plan.planned)
            trial_count += plan.planned.nominal_size * trials_per_configuration
            if spec.settings.limits.cap_trials(trial_count) > MAX_TRIALS:
                raise TooManyTrials(trial_count)
        return self._survey

    def _plan_cell(self, cell: Cell) -> _CellPlan | None:
        """Return the plan of any cell, or None if it has no valid trial."""
        try:
            resolved = recommended_search.resolve(cell, self._builder_for_priors)
        except SpecError as error:
            self._note_invalid_trial(error)
            return None
        return self._plan_searched_cell(resolved) if resolved.cell.searched else self._plan_plain_cell(cell)

    def _plan_plain_cell(self, cell: Cell) -> _CellPlan | None:
        """Return the plan of a cell without a search, or None if its trial is ruled out or invalid."""
        trial = self._first_allowed(cell, [{}])
        if trial is None:
            return None
        return _CellPlan(planned=PlannedCell(cell=cell, starts=[{}], first=trial), signature=trial.id)

    def _plan_searched_cell(self, resolved: ResolvedCell) -> _CellPlan | None:
        """Return the plan of a cell with a search, or None if no valid trial is found in it.

        It builds the search's first trial, and a probe for each end of each range and each option of each choice. The
        probes bring out invalid values before the sweep runs, and their ids show whether two cells are duplicates.
        """
        cell = resolved.cell
        size = cell.size()
        prior_starts = self._prior_starts(resolved)
        given_starts = [*self._given_starts(resolved), *prior_starts]
        first = given_starts[0] if given_starts else self._random_start(cell, size)
        probed = [self._first_allowed(cell, self._draws(cell, probe, MAX_DRAWS_FOR_PROBE)) for probe in cell.probes()]
        if first is None:
            return None

        ids = frozenset(trial.id for trial in [first, *given_starts, *probed] if trial)
        has_conditions = bool(self._document.where)
        if len(ids) == 1 and not has_conditions:
            size = 1  # all probes gave the same trial, so no searched axis has any effect
        elif (has_conditions or first.inactive) and self._is_worth_counting(size):
            # `where` rules some points out, and points that differ only in a key without effect are one trial.
            size = self._count_distinct_trials(cell)

        starts = [trial.point for trial in given_starts]
        if not starts and self._search.kind:  # a sampler that is given as a class chooses its own first point
            starts = [first.point]
        if self._spec.settings.proxy:  # its first rung tries them, so no full run is owed to them
            given_starts = []
        planned = PlannedCell(
            cell=cell,
            starts=starts,
            first=first,
            given_starts=given_starts,
            points=size,
            priors=resolved.priors,
            prior_starts=[trial.point for trial in prior_starts],
        )
        planned.set_size(self._spec.settings)
        return _CellPlan(planned=planned, signature=ids)

    def _given_starts(self, resolved: ResolvedCell) -> list[TrialSpec]:
        """Return the trials for those points of `search.start` that lie in this cell, and note those points as used.

        A searched axis that a point leaves out gets its prior's centre, or else a random value.
        """
        cell = resolved.cell
        centre = resolved.starts[0] if resolved.starts else None
        trials: list[TrialSpec] = []
        for index, values in enumerate(self._search.start):
            point = cell.find(values, otherwise=at_random(random.Random(self._search.seed), centre))
            # `find` looks only at the searched axes, so the values of the grid axes are compared here.
            if point is None or not _has_values(cell.fill(point), values):
                continue
            trial = self._first_allowed(cell, [point])
            if trial:
                self._survey.used_starts.add(index)
                trials.append(trial)
        return trials

    def _prior_starts(self, resolved: ResolvedCell) -> list[TrialSpec]:
        """Return the trials for the priors' centre and neighbours.

        The other searched axes lie at their middles, for which the priors were scaled, unless `where` rules that out.
        """
        cell = resolved.cell
        trials = []
        for start in resolved.starts:
            points = itertools.chain([cell.draw(at_middle(start))], self._draws(cell, start, MAX_DRAWS_FOR_PROBE))
            trials.append(self._first_allowed(cell, points))
        return [trial for trial in trials if trial]

    def _random_start(self, cell: Cell, size: float) -> TrialSpec | None:
        """Return the first random trial that `where` allows, or None if none is found or that trial is invalid.

        `size` is the number of points in the cell. If no draw is allowed, all points of a small search are tried.
        """
        points = self._draws(cell, given=None, count=int(min(MAX_DRAWS_FOR_START, 3 * size)))
        if size <= MAX_COUNTED_POINTS:
            points = itertools.chain(points, cell.points())
        return self._first_allowed(cell, points)

    def _draws(self, cell: Cell, given: Point | None, count: int) -> Iterator[Point]:
        """Return `count` random points, in which the dimensions in `given` keep their given values.

        Every call starts from the search's seed, so that cells are compared on the same points.
        """
        pick = at_random(random.Random(self._search.seed), given)
        return (cell.draw(pick) for _ in range(count))

    def _is_worth_counting(self, size: float) -> bool:
        """Tell whether to build all `size` points of a search in order to count its distinct trials.

        The search must be small. It is then counted if it may have fewer distinct trials than `search.trials` asks for,
        or if counting is cheap even when it is done for every cell.
        """
        if size > MAX_COUNTED_POINTS:
            return False
        may_run_out = size <= 4 * self._search.nominal_trials
        return may_run_out or size * count_cells(self._document.space) <= MAX_COUNTED_POINTS

    def _count_distinct_trials(self, cell: Cell) -> int:
        trials = (self._first_allowed(cell, [point]) for point in cell.points())
        return len({trial.id for trial in trials if trial})

    def _first_allowed(self, cell: Cell, points: Iterable[Point]) -> TrialSpec | None:
        """Return the trial of the first point that `where` allows, or None if there is none or that one is invalid.

        A valid trial is recorded in the survey. An invalid one's mistakes are added to the document's problems.
        """
        for point in points:
            try:
                trial = self._spec.trial(cell, point)
            except SpecError as error:
                self._note_invalid_trial(error)
                return None
            if trial:
                self._record(trial)
                return trial
        return None

    def _note_invalid_trial(self, error: SpecError) -> None:
        self._survey.invalid_trials += 1
        if self._survey.invalid_trials < MAX_REPORTED_TRIALS:
            self._document.problems += error.problems

    def _record(self, trial: TrialSpec) -> None:
        """Add what a valid trial shows to the survey, and its secrets and input files to the spec.

        It also notes a mistake if the sweep has `limits.cost` and the trial has no price.
        """
        spec = self._spec
        survey = self._survey
        survey.notices.update(dict.fromkeys(trial.notices))
        survey.active_keys.update(trial.params)
        survey.placed_params.update(["params"] if trial.recipe.passes_params(trial.config) else trial.referenced)
        survey.reported_metrics.add(trial.config.reported())
        for output in trial.recipe.outputs(trial.config, trial.inputs):
            survey.trials_by_output.setdefault(output, set()).add(trial.id)
        spec.secrets.update(trial.secrets)
        input_files = tuple(file.location + file.content for file in trial.inputs.values())
        spec.with_code.setdefault(input_files, trial)

        if spec.settings.limits.cost and trial.resources.price is None:
            context = Context(settings=self._document.settings, fallback=self._document.origin)
            message = "limits.cost needs resources.price: what one device costs for an hour."
            self._document.problems.append(context.problem("limits.cost", message))


def _has_values(filled: Cell, values: dict[str, Any]) -> bool:
    """Tell whether a filled cell has all these values, by dotted key."""
    return all(key in filled.fixed and to_plain(filled.fixed[key].value) == value for key, value in values.items())
