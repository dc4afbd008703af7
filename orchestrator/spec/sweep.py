"""Defines the Spec: a whole validated sweep, with its settings, its cells and their first trials."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.core.evaluation import TEST
from orchestrator.core.grid import Grid
from orchestrator.core.history import History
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
    size: int = 1  # how many configurations it runs
    priors: dict[str, Prior] = field(default_factory=dict)  # of its recommended searches, by the dimension's name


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
            sizes_by_block.setdefault(self.block_of(planned), []).append(planned.size)
        return sum(self.replicates.final_repeats(sizes) for sizes in sizes_by_block.values())

    @cached_property
    def searched(self) -> bool:
        """Whether any cell has a searched axis."""
        return any(planned.cell.searched for planned in self.cells)

    @cached_property
    def total(self) -> int:
        """The number of trials that the sweep runs, with all replicates and within `limits.trials`."""
        configurations = sum(planned.size for planned in self.cells)
        return self.settings.limits.cap_trials(configurations * self.replicates.certain_count + self.final_repeats)

    def defer_to(self, history: History) -> None:
        """Give the stored trials first claim to their ids, and update the id of each cell's first trial to match.

        This matters where a param is spelled both as 1 and as 1.0, which hash alike. If a trial with 1 is stored
        under an id, the trial with 1.0 in this spec gets another. It also matters where a trial is stored under an id
        that counts the value of a secret. See `spellings.py` and `earlier_ids.py`.
        """
        self.builder.spellings = Spellings(history.trials.values())
        self.builder.earlier_ids = EarlierIds(history, self.recipe)
        for planned in self.cells:
            self.builder.settle_names(planned.first)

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
