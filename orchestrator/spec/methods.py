"""The samplers and schedulers that a spec can name, and their keys. A new one is a row in one of the two tables."""

import re
from collections.abc import Callable
from dataclasses import dataclass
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

from orchestrator.core.config import FreeMap, OneOf, Section, Seed, Texts, as_list, key
from orchestrator.core.values import flatten


@dataclass(frozen=True)
class SamplerKind:
    # Given the module optuna.samplers, a seed, the number of trials and the number of dimensions. None is Sobol's.
    make: Callable[[Any, int, int, int], Any] | None
    startup: int = 0  # results that it needs. Until then points are drawn at random
    stateless: bool = False  # else each draw leaves something in the study, such as its generation
    learns: bool = True
    categories: bool = True  # false where the index of a choice must be given as a number
    several_objectives: bool = True
    package: str | None = None


def _nsga2(samplers: Any, seed: int, trials: int, dimensions: int) -> Any:
    """Its defaults suit thousands of trials, and swapping coordinates would mostly repeat points."""
    size, mutation, blend = max(4, min(24, trials // 5)), 1 / max(dimensions, 5), samplers.nsgaii.BLXAlphaCrossover()
    return samplers.NSGAIISampler(seed=seed, population_size=size, mutation_prob=mutation, crossover=blend)


_TPE = {"n_startup_trials": 1, "multivariate": True, "group": True, "constant_liar": True}
_QUIET = {"warn_independent_sampling": False}
SAMPLERS = {
    "tpe": SamplerKind(lambda x, seed, *_: x.TPESampler(seed=seed, **_TPE), startup=10, stateless=True),
    "random": SamplerKind(lambda x, seed, *_: x.RandomSampler(seed=seed), stateless=True, learns=False),
    "sobol": SamplerKind(None, learns=False),
    "gp": SamplerKind(lambda x, seed, *_: x.GPSampler(seed=seed, n_startup_trials=2, **_QUIET), 10, stateless=True),
    "cmaes": SamplerKind(
        lambda x, seed, *_: x.CmaEsSampler(seed=seed, **_QUIET),
        categories=False,
        several_objectives=False,
        package="cmaes",
    ),
    "nsga2": SamplerKind(_nsga2),
}


@dataclass(frozen=True)
class SchedulerKind:
    implementation: str  # MODULE:CLASS under search/schedulers
    options: tuple[str, ...] = ()  # the keys of Scheduler that it takes
    judges: bool = True  # then every report waits for its verdict
    pauses: bool = False  # it puts trials aside, and may take them up again
    mutates: bool = False  # it changes a trial's values in mid-run
    proposes: bool = False  # new points are its own choice

    @property
    def prunes(self) -> bool:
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
    def _form(cls, value: Any) -> Any:
        if not isinstance(value, dict) or value.keys() - {"class", "args"} or str(value.get("class")).endswith(".py"):
            raise ValueError("must be {class: package.Class or file.py:Class}, with any arguments under `args`")
        return value


class Search(Section):
    trials: PositiveInt = key(20, "Configurations to try in each grid cell that has a searched axis.")
    sampler: Annotated[str | Plugin, OneOf(SAMPLERS, Plugin)] = key(
        "tpe", "How points are chosen: by name, or any Optuna sampler or Tune `Searcher` as `{class, args}`."
    )
    seed: Seed = key(0, "Makes the search repeatable when trials run one at a time.")
    start: Annotated[list[FreeMap], BeforeValidator(as_list)] = key([], "Points to try first, by dotted key.")
    learn_from: Texts = key([], "Earlier sweeps whose results guide this search: specs, folders, or names in `needs`.")
    share_cells: bool = key(False, "Each cell's search learns from the other cells.")

    @field_validator("start")
    @classmethod
    def _dotted(cls, points: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [flatten(point) for point in points]

    @property
    def kind(self) -> SamplerKind | None:
        return SAMPLERS[self.sampler] if isinstance(self.sampler, str) else None


def _progress(value: Any) -> Any:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(%|steps?)\s*", value)):
            raise ValueError("must be a share such as 25% for a built-in recipe, or a step of your own code")
        return float(match[1]) / (100 if match[2] == "%" else 1)
    return value


Progress = Annotated[PositiveFloat, BeforeValidator(_progress), WithJsonSchema({"type": ["number", "string"]})]


class Change(Section):
    step: NonNegativeInt = key(..., "The change applies after the first report at or past this step.")
    values: Annotated[FreeMap, AfterValidator(flatten)] = key(..., "The new values, by dotted key.")


class Scheduler(Section):
    name: Annotated[str, OneOf(SCHEDULERS)] = key("none", "`scheduler: NAME` is short for this.")
    scope: Literal["cell", "sweep"] | None = key(
        None, "Where trials compete. By default `cell` when an axis is searched, else `sweep`."
    )
    grace: Progress | None = key(None, "`asha`, `median`: progress before the first judgement. By default one report.")
    reduction: float = key(3.0, "`asha`: one in this many goes on at each rung.", gt=1)
    every: Progress | None = key(None, "`pbt`, `replay`: progress between pauses. By default each report.")
    quantile: float = key(0.25, "`pbt`: the share that is replaced.", gt=0, le=0.5)
    changes: list[Change] = key([], "`replay`: a list of `{step, values}`, as an export of a PBT trial has it.")

    @model_validator(mode="after")
    def _own_options(self) -> Self:
        if foreign := sorted(self.model_fields_set - {"name", *self.kind.options}):
            options = ", ".join(self.kind.options) or "no options"
            raise ValueError(f"cannot have {foreign[0]}, since `{self.name}` takes {options}")
        return self

    @property
    def kind(self) -> SchedulerKind:
        return SCHEDULERS[self.name]

    def by_cell(self, searched: bool) -> bool:
        return self.scope == "cell" if self.scope else searched

    def values_at(self, step: int) -> dict[str, Any]:
        """Those that a replay has changed by then."""
        past = sorted((change for change in self.changes if change.step <= step), key=lambda change: change.step)
        return {name: value for change in past for name, value in change.values.items()}
