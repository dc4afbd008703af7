"""Lists the samplers and schedulers that a spec can name, and defines their keys. A new one is a row in a table."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from orchestrator.core.config import AMOUNT, NOT_BOOLEAN, FreeMap, OneOf, Section, Seed, Texts, as_list, key
from orchestrator.core.scoring.tolerance import parse_tolerance
from orchestrator.core.values import flatten

SEARCH_RUNS = 20  # without `search.trials`, a cell's search gets at most the compute of so many whole runs
MAX_SCREENED_TRIALS = 400  # and, where a scheduler ends trials early, at most so many trials
OPEN_ENDED = f"until more is not worth it, at most {SEARCH_RUNS} whole runs for each cell"  # as messages put that

# Makes an Optuna sampler from the module `optuna.samplers`, a seed, the number of trials and the number of dimensions.
# The module is passed in and the result is untyped, since reading a spec must not import Optuna.
SamplerFactory = Callable[[ModuleType, int, int, int], Any]


@dataclass(frozen=True, kw_only=True)
class SamplerKind:
    """What a named sampler is and can do."""

    make: SamplerFactory | None  # None for Sobol's sequence, which needs no Optuna sampler
    startup: int = 0  # how many results it needs. Until it has them, points are drawn at random
    stateless: bool = False  # otherwise each draw leaves something in the study, such as its generation
    learns: bool = True  # results guide its later points
    categories: bool = True  # false where the index of a choice must be given as a number
    several_objectives: bool = True
    goes_by_ranks: bool = True  # only the order of the losses matters to it, and not their size
    package: str | None = None  # what it needs beside Optuna


def _tpe(samplers: ModuleType, seed: int, trials: int, dimensions: int) -> object:
    return samplers.TPESampler(seed=seed, n_startup_trials=1, multivariate=True, group=True, constant_liar=True)


def _random(samplers: ModuleType, seed: int, trials: int, dimensions: int) -> object:
    return samplers.RandomSampler(seed=seed)


def _gp(samplers: ModuleType, seed: int, trials: int, dimensions: int) -> object:
    return samplers.GPSampler(seed=seed, n_startup_trials=2, warn_independent_sampling=False)


def _cmaes(samplers: ModuleType, seed: int, trials: int, dimensions: int) -> object:
    return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)


def _nsga2(samplers: ModuleType, seed: int, trials: int, dimensions: int) -> object:
    """Return an NSGA-II sampler that is scaled down, since its defaults suit thousands of trials."""
    return samplers.NSGAIISampler(
        seed=seed,
        population_size=max(4, min(24, trials // 5)),
        mutation_prob=1 / max(dimensions, 5),
        crossover=samplers.nsgaii.BLXAlphaCrossover(),  # swapping coordinates would mostly repeat points
    )


SAMPLERS = {
    "tpe": SamplerKind(make=_tpe, startup=10, stateless=True),
    "random": SamplerKind(make=_random, stateless=True, learns=False),
    "sobol": SamplerKind(make=None, learns=False),
    "gp": SamplerKind(make=_gp, startup=10, stateless=True, goes_by_ranks=False),
    "cmaes": SamplerKind(make=_cmaes, categories=False, several_objectives=False, package="cmaes"),
    "nsga2": SamplerKind(make=_nsga2),
}


@dataclass(frozen=True)
class SchedulerKind:
    """What a named scheduler is and does."""

    implementation: str  # MODULE:CLASS under search/schedulers
    options: tuple[str, ...] = ()  # the keys of Scheduler that it takes
    judges: bool = True  # every report waits for its verdict
    pauses: bool = False  # it puts trials aside, and may take them up again
    mutates: bool = False  # it changes a trial's values in mid-run
    proposes: bool = False  # new points are its own choice

    @property
    def prunes(self) -> bool:
        """Whether it ends bad trials early."""
        return self.judges and not self.mutates


SCHEDULERS = {
    "none": SchedulerKind("base:Scheduler", judges=False),
    "auto": SchedulerKind("auto:Auto", ("scope",), pauses=True, proposes=True),
    "asha": SchedulerKind("stopping:SuccessiveHalving", ("scope", "grace", "reduction")),
    "median": SchedulerKind("stopping:MedianStopping", ("scope", "grace")),
    "pbt": SchedulerKind("pbt:PopulationTraining", ("scope", "every", "quantile"), pauses=True, mutates=True),
    "replay": SchedulerKind("pbt:Replay", ("every", "changes"), pauses=True, mutates=True),
}


class Plugin(Section):
    """A class that the driver builds."""

    path: str = key(..., "`package.module.Class` or `file.py:Class`.", alias="class")
    args: FreeMap = key({}, "Keyword arguments for it. A `{class, args}` among them is built too.")

    @model_validator(mode="before")
    @classmethod
    def _require_class_and_args(cls, value: Any) -> Any:
        has_only_our_keys = isinstance(value, dict) and value.keys() <= {"class", "args"}
        if not has_only_our_keys or str(value.get("class")).endswith(".py"):
            raise ValueError("must be {class: package.Class or file.py:Class}, with any arguments under `args`")
        return value


class Search(Section):
    """How the points of searched axes are chosen."""

    trials: Annotated[PositiveInt, NOT_BOOLEAN] | None = key(
        None,
        "Configurations to try in each grid cell that has a searched axis. "
        f"By default until more is not worth it, for at most {SEARCH_RUNS} whole runs.",
    )
    sampler: Annotated[str | Plugin, OneOf(SAMPLERS, Plugin)] = key(
        "tpe", "How points are chosen: by name, or any Optuna sampler or Tune `Searcher` as `{class, args}`."
    )
    seed: Seed = key(0, "Makes the search repeatable when trials run one at a time.")
    start: Annotated[list[FreeMap], BeforeValidator(as_list)] = key([], "Points to try first, by dotted key.")
    learn_from: Texts = key([], "Earlier sweeps whose results guide this search: specs, folders, or names in `needs`.")
    share_cells: bool = key(False, "Each cell's search learns from the other cells.")
    tolerance: Annotated[float | str, BeforeValidator(parse_tolerance), AMOUNT] | None = key(
        None,
        "A gain that is not worth more trials, or more repeats under `seeds: auto`: "
        "in the objective's units, or such as `1%`. By default the noise of a score.",
    )

    @field_validator("start")
    @classmethod
    def _flatten_points(cls, points: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [flatten(point) for point in points]

    @property
    def nominal_trials(self) -> int:
        """The number of configurations that a cell is counted as before it has run."""
        return self.trials or SEARCH_RUNS

    @property
    def kind(self) -> SamplerKind | None:
        """What the sampler is and can do, or None if it is given as a class."""
        return SAMPLERS[self.sampler] if isinstance(self.sampler, str) else None


def _parse_progress(value: object) -> object:
    """Turn `25%` into the fraction 0.25 and `100 steps` into 100. A value that is no text is returned as it is."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(?P<amount>\d+\.?\d*)\s*(?P<unit>%|steps?)\s*", value)
    if not match:
        raise ValueError("must be a share such as 25% for a built-in recipe, or a step of your own code")
    amount = float(match["amount"])
    return amount / 100 if match["unit"] == "%" else amount


Progress = Annotated[PositiveFloat, BeforeValidator(_parse_progress), WithJsonSchema({"type": ["number", "string"]})]


class Change(Section):
    """New values that a replay gives a trial in mid-run."""

    step: NonNegativeInt = key(..., "The change applies after the first report at or past this step.")
    values: Annotated[FreeMap, AfterValidator(flatten)] = key(..., "The new values, by dotted key.")


class Scheduler(Section):
    """How running trials are stopped, paused or changed."""

    name: Annotated[str, OneOf(SCHEDULERS)] = key(
        "auto", "`scheduler: NAME` is short for this. The default is `none` for a grid, and where `auto` cannot judge."
    )
    scope: Literal["cell", "sweep"] | None = key(
        None, "Where trials compete. By default `cell` when an axis is searched, else `sweep`."
    )
    grace: Progress | None = key(None, "`asha`, `median`: progress before the first judgement. By default one report.")
    reduction: float = key(3.0, "`asha`: one in this many goes on at each rung.", gt=1)
    every: Progress | None = key(None, "`pbt`, `replay`: progress between pauses. By default each report.")
    quantile: float = key(0.25, "`pbt`: the share that is replaced.", gt=0, le=0.5)
    changes: list[Change] = key([], "`replay`: a list of `{step, values}`, as an export of a PBT trial has it.")

    @model_validator(mode="after")
    def _refuse_options_of_other_schedulers(self) -> Self:
        unusable = sorted(self.model_fields_set - {"name", *self.kind.options})
        if unusable:
            options = ", ".join(self.kind.options) or "no options"
            raise ValueError(f"cannot have {unusable[0]}, since `{self.name}` takes {options}")
        return self

    @property
    def kind(self) -> SchedulerKind:
        """What the scheduler is and does."""
        return SCHEDULERS[self.name]

    @property
    def is_written(self) -> bool:
        """Whether the spec asks for this scheduler, which is otherwise the default `auto`."""
        return bool(self.model_fields_set)

    def by_cell(self, searched: bool) -> bool:
        """Tell whether a trial is compared only with those of its own grid cell, and not with the whole sweep.

        `scope` decides if it is set. Otherwise `searched` does, which says whether the sweep has a searched axis.
        """
        return self.scope == "cell" if self.scope else searched

    def values_at(self, step: int) -> dict[str, Any]:
        """Return the latest value of each key that a replay has changed by this step."""
        values: dict[str, Any] = {}
        for change in sorted(self.changes, key=lambda change: change.step):
            if change.step <= step:
                values |= change.values
        return values
