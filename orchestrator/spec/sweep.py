"""Defines the Spec: a whole validated sweep, with its settings, its cells and their first trials."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.core.history import History
from orchestrator.core.replicates import Replicates
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.earlier_ids import EarlierIds
from orchestrator.spec.identity import population_salt
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.settings import Settings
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


@dataclass
class Spec:
    """A validated sweep, from which any of its trials can be built."""

    settings: Settings
    document: Document
    builder: TrialBuilder
    secrets: dict[str, str] = field(repr=False)  # those that it reads or writes out, by their reference
    seeds: list[int] = field(default_factory=list)
    cells: list[PlannedCell] = field(default_factory=list)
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
        return Replicates(seeds=tuple(self.seeds), top=self.settings.seeds.top)

    @cached_property
    def searched(self) -> bool:
        """Whether any cell has a searched axis."""
        return any(planned.cell.searched for planned in self.cells)

    @cached_property
    def total(self) -> int:
        """The number of trials that the sweep runs, with all replicates and within `limits.trials`."""
        configurations = sum(planned.size for planned in self.cells)
        return self.settings.limits.cap_trials(self.replicates.total_trials(configurations))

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
        self, cell: Cell, point: Point, seed: int | None = None, place: int = 0, changed: dict[str, Any] | None = None
    ) -> TrialSpec | None:
        """Return the trial at a point of a cell, or None if `where` rules it out. Raises SpecError if it is invalid.

        Args:
            seed: The seed of one repeat of the configuration. By default it is that of the first.
            place: The trial's number within its cell. Under PBT it is hashed into the id.
            changed: The values that the scheduler `replay` has given the trial in mid-run, by dotted key.
        """
        filled = cell.fill(point)
        if changed:
            origin = self.document.settings["scheduler.changes"].origin
            filled |= Cell(fixed={key: Setting(escape(value), origin) for key, value in changed.items()})
        if seed is None:
            seed = self.replicates.first_seed
        trial = self.builder.build(filled, seed, population_salt(self.settings, self.document.space, place))
        if trial:
            trial.cell = cell
            trial.point = point
            trial.place = place
            trial.settings = self.settings
        return trial
