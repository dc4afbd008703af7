"""A whole spec, validated: its settings, its cells and their first trials."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.core.history import History
from orchestrator.core.replicates import Replicates
from orchestrator.core.values import canonical_json, digest, exact_json
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.axes import Axis, Choice, Setting
from orchestrator.spec.merging import Document
from orchestrator.spec.references import escape
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point, walk
from orchestrator.spec.spellings import Spellings
from orchestrator.spec.trials import TrialBuilder, TrialSpec


def _in_an_id(axis: Axis) -> str:
    """Stored populations are named by choices in which 1 and 1.0 were one option."""
    if isinstance(axis, Choice):
        firsts = {canonical_json(option.value): option for option in reversed(axis.options)}
        axis = replace(axis, options=[x for x in axis.options if firsts[canonical_json(x.value)] is x])
    return str(axis)


@dataclass
class PlannedCell:
    cell: Cell
    starts: list[Point]  # tried first, in order. A cell without a search has one empty point
    first: TrialSpec
    size: int = 1  # how many configurations it runs


@dataclass
class Spec:
    settings: Settings
    document: Document
    builder: TrialBuilder
    secrets: dict[str, str]
    seeds: list[int] = field(default_factory=list)
    cells: list[PlannedCell] = field(default_factory=list)
    with_code: dict[tuple[str, ...], TrialSpec] = field(default_factory=dict)  # one for each set of input files
    warnings: list[Problem] = field(default_factory=list)
    blockers: list[Problem] = field(default_factory=list)  # a plan warns of these, and a run refuses them
    provisional: bool = False  # it holds stand-ins for a needed sweep's results, so its trials are not the real ones

    @property
    def recipe(self) -> Recipe:
        return self.builder.recipe

    @cached_property
    def replicates(self) -> Replicates:
        return Replicates(seeds=tuple(self.seeds), top=self.settings.seeds.top)

    @cached_property
    def searched(self) -> bool:
        return any(planned.cell.searched for planned in self.cells)

    @cached_property
    def total(self) -> int:
        configurations = sum(planned.size for planned in self.cells)
        repeated = min(self.settings.seeds.top or configurations, configurations)
        total = configurations + repeated * max(len(self.seeds) - 1, 0)
        return min(total, self.settings.limits.trials or total)

    def defer_to(self, history: History) -> None:
        """Where an id is stored for one spelling of a number, the other spelling takes a new id."""
        if self.builder.recipe.takes_params:
            self.builder.spellings = Spellings(history.trials.values())
            for first in (planned.first for planned in self.cells):
                if first.spelling:
                    first.id, first.group = self.builder.spellings.names(first.spelling)

    def trial(
        self, cell: Cell, point: Point, seed: int | None = None, place: int = 0, changed: dict[str, Any] | None = None
    ) -> TrialSpec | None:
        """None when `where` rules the point out. `place` is its number in a PBT population.

        `changed` holds the values that a replay has given it in mid-run.
        """
        salt, filled, scheduler = None, cell.fill(point), self.settings.scheduler
        if changed:
            origin = self.document.settings["scheduler.changes"].origin
            filled |= Cell({key: Setting(escape(value), origin) for key, value in changed.items()})
        if scheduler.name == "replay":
            salt = digest(exact_json(scheduler.model_dump(exclude_defaults=True)))
        elif scheduler.kind.mutates:
            steering = self.settings.model_dump(include={"scheduler", "objective", "search"}, exclude_defaults=True)
            for objective in steering.get("objective", ()):
                objective.pop("target", None)
            for name in ("learn_from", "share_cells"):
                if steering.get("search", {}).pop(name, None) and not steering["search"]:
                    del steering["search"]
            axes = sorted((path, key, _in_an_id(axis)) for path, key, axis in walk(self.document.space))
            salt = digest([steering, axes, place])
        if trial := self.builder.build(filled, self.seeds[0] if seed is None and self.seeds else seed, salt):
            trial.cell, trial.point, trial.place, trial.settings = cell, point, place, self.settings
        return trial
