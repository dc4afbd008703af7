"""Defines the Spec: a whole validated sweep, with its settings, its cells and their first trials."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.core.evaluation import TEST
from orchestrator.core.grid import Grid
from orchestrator.core.history import History
from orchestrator.core.proxy import Ladder
from orchestrator.core.records import Steering
from orchestrator.core.replicates import Replicate, Replicates
from orchestrator.core.values import exact_json
from orchestrator.recipes import registry
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import writing
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.earlier_ids import EarlierIds
from orchestrator.spec.identity import population_salt
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.search_defaults import continues_earlier_search, with_earlier_defaults
from orchestrator.spec.settings import RACE_ENTRANTS, Settings
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.spellings import Spellings
from orchestrator.spec.trial_builder import TrialBuilder
from orchestrator.spec.trials import TrialSpec


@dataclass
class PlannedCell:
    """A cell that has at least one valid trial, with what its search starts from."""

    cell: Cell
    starts: list[Point]  # tried first, in order. A cell without a search has one empty point
    first: TrialSpec
    priors: dict[str, Prior] = field(default_factory=dict)  # of its recommended searches, by the dimension's name
    prior_starts: list[Point] = field(default_factory=list)  # their centre and neighbours, which run whole
    given_starts: list[TrialSpec] = field(default_factory=list)  # of `search.start` and of its priors
    points: float = 1  # how many distinct configurations it has, which is infinity if an axis is continuous
    size: int = 1  # how many of them it runs, or at most runs if its search is open-ended
    nominal_size: int = 1  # how many it counts as in a total. For an open-ended search, that is its most whole runs

    def set_size(self, settings: Settings) -> None:
        """Work out both sizes from the cell's points and the settings of its search."""
        least = len(self.given_starts) if settings.is_open_ended else 0
        self.size = int(min(self.points, max(settings.most_configurations, least)))
        self.nominal_size = int(min(self.points, settings.search.nominal_trials))

    def count_untried_starts(self, trials: Iterable[TrialSpec]) -> int:
        """Return how many points of `search.start` are not among these trials, and have room within the size."""
        tried = {trial.group for trial in trials}
        untried = {start.group for start in self.given_starts} - tried
        return min(len(untried), max(self.size - len(tried), 0))


@dataclass
class Spec:
    """A validated sweep, from which any of its trials can be built."""

    settings: Settings
    document: Document
    builder: TrialBuilder
    secrets: dict[str, str] = field(repr=False)  # those that it reads or writes out, by their reference
    seeds: list[int] = field(default_factory=list)
    folds: int = 0  # over which each configuration is repeated
    cells: list[PlannedCell] = field(default_factory=list)
    has_test: bool = False  # some trial has test rows
    programs: list[TrialSpec] = field(default_factory=list)  # an example of each entry of `evaluate`
    with_code: dict[tuple[str, ...], TrialSpec] = field(default_factory=dict)  # one trial for each set of input files
    warnings: list[Problem] = field(default_factory=list)
    blockers: list[Problem] = field(default_factory=list)  # a plan warns of these, and a run refuses them
    provisional: bool = False  # placeholders stand for a needed sweep's results, so its trials are not the real ones
    keeps_earlier_defaults: bool = False  # it goes on with a search that an earlier release began
    ladder: Ladder = field(default_factory=Ladder)  # what the rungs of a `proxy` have found, once a chain has read it

    @property
    def recipe(self) -> Recipe:
        """What each trial runs."""
        return self.builder.recipe

    @cached_property
    def replicates(self) -> Replicates:
        """How often each configuration is repeated."""
        seeds = self.settings.seeds
        return Replicates(
            seeds=tuple(self.seeds),
            folds=self.folds,
            top=seeds.top or (RACE_ENTRANTS if seeds.races else None),
            races=seeds.races,
            tolerance=self.settings.search.tolerance,
            grid=Grid(writing.forms(self.document.space), self.settings.blocks, self.settings.baseline),
        )

    @property
    def evaluations(self) -> dict[str, int]:
        """How many of the best trials get each evaluation, by its name. The scoring of the test rows is one."""
        tops = {name: evaluation.top for name, evaluation in self.settings.evaluate.items()}
        return {TEST: 1, **tops} if self.has_test else tops

    @property
    def saves_weights(self) -> bool:
        """Whether trials store weights at all. Under `checkpoints.keep: 0` they do so only to have them evaluated."""
        checkpoints = self.settings.checkpoints
        return checkpoints.save != "none" and (checkpoints.keep != 0 or bool(self.evaluations))

    def block_of(self, planned: PlannedCell) -> str:
        """Return a text that is the same for the cells of one block."""
        return exact_json(self.replicates.grid.block_values(planned.first.params)) if self.settings.blocks else ""

    @cached_property
    def final_repeats(self) -> int:
        """The number of trials that are certain to follow the search, to repeat its best configurations."""
        sizes_by_block: dict[str, list[int]] = {}
        for planned in self.cells if self.replicates.repeats_only_the_best else ():
            sizes_by_block.setdefault(self.block_of(planned), []).append(planned.nominal_size)
        return sum(self.replicates.final_repeats(sizes) for sizes in sizes_by_block.values())

    @cached_property
    def searched(self) -> bool:
        """Whether any cell has a searched axis."""
        return any(planned.cell.searched for planned in self.cells)

    @property
    def open_ended(self) -> bool:
        """Whether the sweep has searches that stop by themselves."""
        return self.searched and self.settings.is_open_ended

    @cached_property
    def search_runs(self) -> int:
        """The most whole runs that all open-ended searches together may spend, without repeats."""
        return sum(planned.nominal_size for planned in self.cells if planned.cell.searched)

    @property
    def steering(self) -> Steering | None:
        """How its searches are run, as a run stores that. It is None under the defaults of an earlier release."""
        if self.keeps_earlier_defaults:
            return None
        return Steering(scheduler=self.settings.scheduler.name, open_ended=self.open_ended)

    @cached_property
    def total(self) -> int:
        """The number of trials that the sweep runs, with all replicates and within `limits.trials`.

        An open-ended search counts as its nominal size, though it may run fewer trials, or more that end early.
        """
        return self.total_with(sum(planned.nominal_size for planned in self.cells))

    def total_with(self, configurations: int) -> int:
        """Return the number of trials that the sweep runs if it has so many configurations."""
        return self.settings.limits.cap_trials(configurations * self.replicates.certain_count + self.final_repeats)

    def defer_to(self, history: History) -> None:
        """Give the stored trials first claim to their ids, and update the id of each cell's first trial to match.

        This matters where a param is spelled both as 1 and as 1.0, which hash alike. If a trial with 1 is stored
        under an id, the trial with 1.0 in this spec gets another. It also matters where a trial is stored under an id
        that counts the value of a secret. See `spellings.py` and `earlier_ids.py`.

        A search that an earlier release began also gets that release's defaults here.
        """
        if history.runs and continues_earlier_search(history.runs[-1], writing.merged(self.document)):
            self._keep_earlier_defaults()
        self.builder.spellings = Spellings(history.trials.values())
        self.builder.earlier_ids = EarlierIds(history, self.recipe)
        for planned in self.cells:
            for trial in (planned.first, *planned.given_starts[1:]):
                self.builder.settle_names(trial)

    def _keep_earlier_defaults(self) -> None:
        self.keeps_earlier_defaults = True
        self.settings = with_earlier_defaults(self.settings)
        for planned in self.cells:
            planned.first.settings = self.settings
            planned.set_size(self.settings)

    def new_earlier_ids(self, trials: Iterable[TrialSpec]) -> dict[str, str]:
        """Return the ids that a run should record, so that these trials are still found once a secret is renewed."""
        return self.builder.earlier_ids.new_links(trials) if self.builder.earlier_ids else {}

    def trial(
        self,
        cell: Cell,
        point: Point,
        replicate: Replicate | None = None,
        place: int = 0,
        changed: dict[str, Any] | None = None,
    ) -> TrialSpec | None:
        """Return the trial at a point of a cell, or None if `where` rules it out. Raises SpecError if it is invalid.

        Args:
            replicate: Which trial of the configuration it is. By default it is the first.
            place: The trial's number within its cell. Under PBT it is hashed into the id.
            changed: The values that the scheduler `replay` has given the trial in mid-run, by dotted key.
        """
        filled = cell.fill(point)
        if changed:
            origin = self.document.settings["scheduler.changes"].origin
            filled |= Cell(fixed={key: Setting(escape(value), origin) for key, value in changed.items()})
        salt = population_salt(self.settings, self.document.space, place)
        trial = self.builder.build(filled, replicate or self.replicates.first, salt)
        if trial:
            trial.cell = cell
            trial.point = point
            trial.place = place
            trial.settings = self.settings
        return trial

    def evaluation(self, trial: TrialSpec, name: str) -> TrialSpec | None:
        """Return what evaluates a trial's weights under this name, or None if the trial has no test rows to score.

        Its id is a digest of all that the evaluation computes, apart from the weights. Raises SpecError.
        """
        filled = trial.cell.fill(trial.point)
        replicate = self.replicates.replicate_of(trial)
        if name == TEST:
            program = self.builder.build_test(filled, replicate)
        else:
            recipe = registry.load(self.settings.evaluate[name].recipe_name)
            program = self.builder.build_evaluation(filled, replicate, name, recipe)
        if program:
            program.cell = trial.cell
            program.point = trial.point
            program.settings = self.settings
        return program
