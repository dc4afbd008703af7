"""Defines the TrialSpec: one validated trial, with its id, its configuration and the files that it reads."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.core.assignment import InputFile
from orchestrator.core.config import keys_of
from orchestrator.core.errors import Problem
from orchestrator.core.findings import Level
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.records import Definition
from orchestrator.core.redaction import hide_passwords
from orchestrator.core.trajectory import Trajectory
from orchestrator.core.usercode import code_root
from orchestrator.core.values import flatten, is_within, nest, to_plain
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import lineage
from orchestrator.spec.settings import Common, Resources, Settings
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.spellings import Spelling


class Notice(NamedTuple):
    """What a check found, with the place in the spec and how serious it is."""

    level: Level
    problem: Problem


@dataclass(slots=True)
class TrialSpec:
    """One validated trial."""

    id: str
    group: str  # the same for all replicates of a configuration
    identity: dict[str, Any] = field(repr=False)  # what its id is a digest of
    neutral: dict[str, Any] = field(repr=False)  # the keys that it sets but that do not change its result
    seed: int
    params: dict[str, Any]  # its value for each axis
    written: dict[str, Any]  # the axes as the spec spells them, by which an edited space finds the trial again
    recipe: Recipe
    config: RecipeConfig
    resources: Resources
    inputs: dict[str, InputFile]  # by the key that names each
    hidden: dict[str, Any]  # what to show for each key whose value came from the environment or holds a secret
    secrets: dict[str, str] = field(repr=False)  # by their reference
    inactive: frozenset[str]  # the keys and sections that have no effect in it
    notices: list[Notice] = field(default_factory=list)  # its warnings and blockers
    fold: int | None = None  # the one that it holds out
    folds: int | None = None
    referenced: frozenset[str] = frozenset()  # the params that its other keys refer to, directly or through others
    refers_to_fold: bool = False  # one of its keys holds ${fold}
    cell: Cell = field(init=False)
    point: Point = field(init=False)
    place: int = 0  # its number among the cell's trials
    spelling: Spelling | None = None  # for a recipe with `params`, and for a trial with `names_by_value`
    # The id and the group that a store has if an earlier release counted the values of the trial's secrets.
    names_by_value: tuple[str, str] | None = field(default=None, repr=False)
    has_former_default: bool = False  # a key is set to an earlier release's default, which those names leave out
    settings: Settings = field(init=False, repr=False)  # its sweep's
    _root: str | None = field(default=None, compare=False)
    _trajectory: Trajectory | None = field(default=None, compare=False)
    _trajectory_measured: tuple[float, ...] = field(default=(), compare=False)  # what `_trajectory` was computed from

    @property
    def root(self) -> str:
        """A digest that is equal for trials that begin alike and so can share their first steps of training.

        It is empty if the trial shares no steps.
        """
        if self._root is None:
            self._root = lineage.root(self, self.settings)
        return self._root

    def trajectory(self, measured: Sequence[float] = ()) -> Trajectory:
        """Return the steps at which this trial's late keys, such as a cooldown's, begin to affect its training.

        `measured` holds the steps in an epoch and the tokens in a step, or nothing if no trial has seen the data yet.
        """
        if self._trajectory is None or self._trajectory_measured != tuple(measured):
            self._trajectory = lineage.trajectory(self, self.settings, measured)
            self._trajectory_measured = tuple(measured)
        return self._trajectory

    @property
    def code_root(self) -> str:
        """The folder that the paths of its local modules are relative to, or an empty text if it has no code."""
        locations = {key: file.location for key, file in self.inputs.items()}
        command_folder = getattr(self.config, "folder", None) if self.recipe.launches_process else None
        return code_root(locations, command_folder)

    @property
    def imported_files(self) -> tuple[str, ...]:
        """The paths of the user's Python files that the trial's worker imports into its own process."""
        return tuple(file.location for key, file in self.inputs.items() if file.is_imported(key))

    def shown(self) -> dict[str, Any]:
        """Return the whole configuration with references in place of secrets, so that it can be stored and printed."""
        common = {"seed": self.seed, "resources": self.resources.model_dump(exclude={"priority"})}  # which only steers
        if self.folds:
            common |= {"folds": self.folds, "fold": self.fold}
        config: dict[str, Any] = to_plain(self.config.model_dump(by_alias=True) | common)
        if not self.hidden:
            return config
        public = {key: value for key, value in flatten(config).items() if not is_within(key, self.hidden)}
        return nest(public | self.hidden)

    def definition(self) -> Definition:
        """Return the record by which the ledger knows this trial."""
        return Definition(
            id=self.id,
            group=self.group,
            lineage=None,
            seed=self.seed,
            params=self.params,
            written=self.written,
            place=self.place,
            config=self.shown(),
            inputs={key: hide_passwords(file.identity) for key, file in self.inputs.items()},
        )


@functools.cache
def defaults_of(recipe: Recipe) -> dict[str, Any]:
    """Return the default of every dotted key of a recipe's trials that has one."""
    fields = [*keys_of(recipe.config_class), *keys_of(Common)]
    return {key: info.get_default(call_default_factory=True) for key, info in fields if not info.is_required()}
