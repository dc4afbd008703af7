"""Learns how the params of the user's own code set the length of a run, from the trials that have completed.

The length is taken to be a product of at most two params or their inverses, such as `epochs / batch_size`. Every such
law is tried, and the one that explains the completed runs best is taken. The params' names break the tie at first.
"""

import itertools
import math
import random
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from orchestrator.core.values import is_number, to_plain
from orchestrator.spec.space import Cell, Point, at_random

Numbers = Mapping[str, float]  # the positive numbers among a trial's params, by dotted key

LENGTH_NAME = re.compile(
    r"(n|num|max|total|train|training|boost|[_-])*(epochs?|steps|timesteps|iters?|iterations|rounds?|estimators|updates)",
    re.IGNORECASE,
)
BATCH_NAME = re.compile(r".*batch([_-]?size)?|bs", re.IGNORECASE)

# The logarithm of the prior odds that a factor is part of the law.
LENGTH_NAME_ODDS = 1.5
BATCH_NAME_ODDS = -1.0
OTHER_NAME_ODDS = -4.0

ROUNDING = 0.05  # the error in the logarithm of a length that even the right law makes
MAX_RUNS_FITTED = 16
MAX_KEYS = 12
SPACE_SAMPLES = 64


class Law(NamedTuple):
    """A run's length is proportional to the product of the `lengthening` params, divided by the `shortening` ones.

    A param that shortens a run, as the batch size does, makes each step cost more in the same measure.
    """

    lengthening: tuple[str, ...] = ()
    shortening: tuple[str, ...] = ()

    def length(self, numbers: Numbers) -> float:
        """Return the length of a run with these params, up to a constant factor."""
        return self.cost(numbers) / math.prod(numbers[key] for key in self.shortening)

    def cost(self, numbers: Numbers) -> float:
        """Return the cost of a whole run with these params, up to a constant factor."""
        return math.prod(numbers[key] for key in self.lengthening)


class _Means(NamedTuple):
    """The mean length and the mean cost of a run over the space, in a law's own units."""

    length: float
    cost: float


class CompletedRun(NamedTuple):
    """The params of a trial that has completed, and the step at which it did."""

    numbers: Numbers
    length: float


def positive_numbers(cell: Cell, point: Point) -> Numbers:
    """Return the values of the axes that are positive numbers at a point of a cell."""
    values = {key: to_plain(setting.value) for key, setting in cell.fill(point).fixed.items()}
    return {key: value for key, value in values.items() if is_number(value) and 1e-30 < value < 1e30}


class RunLengths:
    """Predicts how long a run is and what it costs, relative to the mean over the space of some cells."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._fitted_runs: list[CompletedRun] = []

    @cached_property
    def _space_sample(self) -> list[Numbers]:
        """The numbers of some points that are spread over the cells. They are the same in every process."""
        pick = at_random(random.Random(0))
        count = len(self._cells)
        cells = [self._cells[index * count // SPACE_SAMPLES] for index in range(SPACE_SAMPLES)]
        return [positive_numbers(cell, cell.draw(pick)) for cell in cells]

    @cached_property
    def _keys(self) -> list[str]:
        """The keys that vary and are positive numbers throughout the sample, with the likeliest ones first."""
        first, *others = self._space_sample
        shared = [key for key in first if all(key in numbers for numbers in others)]
        varying = [key for key in shared if any(numbers[key] != first[key] for numbers in others)]
        return sorted(varying, key=lambda key: -max(_lengthening_odds(key), _shortening_odds(key)))[:MAX_KEYS]

    @cached_property
    def law(self) -> Law:
        """The law that the names and the completed runs support best."""
        runs = [run for run in self._fitted_runs if self._covers(run.numbers)]
        return max(_laws(self._keys), key=lambda law: _log_prior(law) + _log_likelihood(law, runs))

    @cached_property
    def _means(self) -> _Means:
        return _Means(
            length=statistics.fmean(map(self.law.length, self._space_sample)),
            cost=statistics.fmean(map(self.law.cost, self._space_sample)),
        )

    def fit(self, runs: Sequence[CompletedRun]) -> bool:
        """Choose the law anew from the first completed runs, and return whether it has changed."""
        runs = list(runs[:MAX_RUNS_FITTED])
        if runs == self._fitted_runs:
            return False
        previous_law = self.law
        self._fitted_runs = runs
        del self.law
        self.__dict__.pop("_means", None)
        return self.law != previous_law

    def _covers(self, numbers: Numbers) -> bool:
        return all(key in numbers for key in self._keys)

    def relative_length(self, cell: Cell, point: Point) -> float:
        """Return the length of a run at this point, as a multiple of the mean length."""
        numbers = self._numbers(cell, point)
        return self.law.length(numbers) / self._means.length if numbers else 1.0

    def relative_cost(self, cell: Cell, point: Point) -> float:
        """Return the cost of a whole run at this point, as a multiple of the mean cost."""
        numbers = self._numbers(cell, point)
        return self.law.cost(numbers) / self._means.cost if numbers else 1.0

    def _numbers(self, cell: Cell, point: Point) -> Numbers | None:
        """Return the numbers at a point, or None if the law does not need them or does not apply to them."""
        if self.law == Law():
            return None
        numbers = positive_numbers(cell, point)
        return numbers if self._covers(numbers) else None

    def named_length(self) -> float | None:
        """Return the mean length if a step is one unit of the law's only param, or None if the law has not just one."""
        is_one_param = len(self.law.lengthening) == 1 and not self.law.shortening
        return self._means.length if is_one_param else None


def _laws(keys: Sequence[str]) -> Iterator[Law]:
    """Yield every law of at most two of these keys, with the simplest first."""
    yield Law()
    for key in keys:
        yield Law(lengthening=(key,))
        yield Law(shortening=(key,))
    for pair in itertools.combinations(keys, 2):
        yield Law(lengthening=pair)
    for lengthening, shortening in itertools.permutations(keys, 2):
        yield Law(lengthening=(lengthening,), shortening=(shortening,))


def _lengthening_odds(key: str) -> float:
    return LENGTH_NAME_ODDS if LENGTH_NAME.fullmatch(key.rpartition(".")[2]) else OTHER_NAME_ODDS


def _shortening_odds(key: str) -> float:
    return BATCH_NAME_ODDS if BATCH_NAME.fullmatch(key.rpartition(".")[2]) else OTHER_NAME_ODDS


def _log_prior(law: Law) -> float:
    return sum(map(_lengthening_odds, law.lengthening)) + sum(map(_shortening_odds, law.shortening))


def _log_likelihood(law: Law, runs: Sequence[CompletedRun]) -> float:
    """Return how well a law explains the lengths, whatever its constant factor and the size of its errors are.

    The errors count by their absolute size, so that one run which gave up early does not decide.
    """
    if len(runs) < 2:
        return 0.0
    log_factors = [math.log(run.length / law.length(run.numbers)) for run in runs]
    typical = statistics.median(log_factors)
    mean_error = sum(abs(factor - typical) for factor in log_factors) / (len(runs) - 1)
    return -(len(runs) - 1) * math.log(mean_error + ROUNDING)
