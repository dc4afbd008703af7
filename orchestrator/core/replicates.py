"""Says how often each configuration is repeated. Everything that counts or schedules repeats asks here."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from orchestrator.core.grid import Grid
from orchestrator.core.records import Run

MIN_RACE_LENGTH = 3  # replicates, from which the noise can be told


class Replicate(NamedTuple):
    """What tells one trial of a configuration from the others. None leaves that key as the spec has it."""

    seed: int | None = None
    fold: int | None = None


class Repeatable(Protocol):
    """A planned or a stored trial."""

    @property
    def seed(self) -> int: ...

    @property
    def fold(self) -> int | None: ...


@dataclass(frozen=True)
class Replicates:
    """The repeats that a spec asks for. A replicate is one trial of a configuration, known by its seed and its fold.

    A configuration's first replicate is the one that samplers and schedulers see. The others are its "repeats".
    An instance is false when the spec asks for no replicates.
    """

    seeds: tuple[int, ...] = ()
    folds: int = 0
    top: int | None = None  # repeat only this many of the best configurations, once the search has ended
    races: bool = False  # those get only as many repeats as it takes to tell them apart
    tolerance: float | str | None = None  # a gap that is not worth more repeats, as `search.tolerance` writes it
    grid: Grid = field(default_factory=Grid)  # its blocks have finalists of their own

    def __bool__(self) -> bool:
        return bool(self.seeds or self.folds)

    @classmethod
    def of_run(cls, run: Run) -> "Replicates":
        """Return the repeats that a recorded run asked for."""
        options = dict(run.comparison)
        written = run.spec.get("seeds")
        if "top" not in options and isinstance(written, dict) and isinstance(written.get("top"), int):
            options["top"] = written["top"]  # formats 1 and 2 have it only there
        grid = Grid(run.spec.get("space", {}), blocks=options.pop("blocks", ()), baseline=options.pop("baseline", {}))
        return cls(seeds=tuple(run.seeds), grid=grid, **options)

    def stored(self) -> dict[str, Any]:
        """Return what a run records beside its seeds and its spec, for `of_run`."""
        options = {
            "folds": self.folds,
            "top": self.top,
            "races": self.races,
            "tolerance": self.tolerance,
            "blocks": list(self.grid.blocks),
            "baseline": dict(self.grid.baseline),
        }
        return {name: value for name, value in options.items() if value}

    @cached_property
    def in_order(self) -> list[Replicate]:
        """All replicates, in the order in which they run: each fold of one seed before the next seed."""
        seeds = self.seeds or (None,)
        folds = range(self.folds) if self.folds else (None,)
        return [Replicate(seed=seed, fold=fold) for seed in seeds for fold in folds]

    @cached_property
    def _positions(self) -> dict[Replicate, int]:
        return {replicate: position for position, replicate in enumerate(self.in_order)}

    @property
    def count(self) -> int:
        """The number of trials of a configuration that has all its replicates."""
        return max(len(self.seeds), 1) * max(self.folds, 1)

    @property
    def first(self) -> Replicate:
        """The replicate that each configuration runs first."""
        return self.in_order[0]

    @property
    def unit(self) -> str:
        """What the replicates are called in a text."""
        if self.folds and len(self.seeds) > 1:
            return "run"
        return "fold" if self.folds else "seed"

    @property
    def least_in_race(self) -> int:
        """The fewest replicates with which a configuration can win a race."""
        return min(max(MIN_RACE_LENGTH, self.folds), self.count)

    @property
    def repeats_only_the_best(self) -> bool:
        """Whether the repeats wait until the search has ended and its best configurations are known."""
        return self.top is not None

    @property
    def certain_count(self) -> int:
        """The number of trials that every configuration is owed, whatever its score."""
        return 1 if self.repeats_only_the_best else self.count

    @property
    def certain_repeats(self) -> list[Replicate]:
        """The repeats that every configuration is owed, whatever its score."""
        return self.in_order[1 : self.certain_count]

    def replicate_of(self, trial: Repeatable) -> Replicate:
        """Return which replicate a trial is. It may be one that the spec no longer asks for."""
        return Replicate(seed=trial.seed if self.seeds else None, fold=trial.fold if self.folds else None)

    def position_of(self, trial: Repeatable) -> int | None:
        """Return a trial's place in `in_order`, or None if it is none of these replicates."""
        return self._positions.get(self.replicate_of(trial))

    def missing(self, present: Collection[Repeatable], count: int | None = None) -> list[Replicate]:
        """Return those of the first `count` replicates, or of all, that a configuration with these trials lacks."""
        known = {self.replicate_of(trial) for trial in present}
        return [replicate for replicate in self.in_order[:count] if replicate not in known]

    def final_repeats(self, cell_sizes: Collection[int]) -> int:
        """Return how many trials follow the search of one block to repeat its best configurations, or 0 without `top`.

        `cell_sizes` holds the number of configurations in each of its cells. The count is the least that is certain,
        since a race, and the winners of further cells, can add to it.
        """
        finalists = min(self.top or 0, sum(cell_sizes))
        if self.races:
            finalists = min(finalists, MIN_RACE_LENGTH)
        if self.top and self.grid.baseline:
            finalists = max(finalists, len(cell_sizes))
        return finalists * ((self.least_in_race if self.races else self.count) - 1)


NO_REPLICATES = Replicates()
