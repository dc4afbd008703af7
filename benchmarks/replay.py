"""Serves recorded learning curves in place of training.

A table is gzip JSON, {metric, goal, rows: [{params, curve}]}, with null where a run diverged.
"""

import copy
import gzip
import json
import math
import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy

from benchmarks import curves
from orchestrator.core.values import is_number

MAX_RUNS = 200  # whole runs of compute, after which a search counts as never reaching the target
REGRET_MARKS = (5, 10, 20)  # whole runs of compute, after which the regret is taken
MAX_CHOICES = 10  # a numeric param with more distinct values becomes a range
CATEGORY_MISMATCH = 1e6  # the squared distance between two different categories


class ReplayOver(Exception):
    """The replay has used its compute, or has no rows left."""


class _NumericColumn(NamedTuple):
    transform: Callable  # the logarithm if all values are positive, and else the identity
    values: numpy.ndarray  # of all rows, transformed
    span: float


class Table:
    """Recorded curves, as losses, with a search space that covers their params.

    Attributes:
        target: The loss that the best 1% of the rows reach.
        length: The mean number of points in a curve, which counts as one whole run.
        cap: The cost of a search that never reaches the target.
    """

    def __init__(self, data):
        sign = 1 if data["goal"].startswith("min") else -1
        rows = data["rows"]
        self.curves = [[math.nan if value is None else sign * value for value in row["curve"]] for row in rows]
        self.params = {name: [row["params"][name] for row in rows] for name in rows[0]["params"]}
        self._best_losses = sorted(min(filter(math.isfinite, curve), default=math.inf) for curve in self.curves)
        self.target = self._best_losses[math.ceil(len(rows) / 100) - 1]
        self.length = statistics.fmean(map(len, self.curves))
        self.cap = round(MAX_RUNS * self.length)
        self.space = {name: _axis(values) for name, values in self.params.items()}
        self._numeric_columns = {
            name: _numeric_column(values) for name, values in self.params.items() if all(map(is_number, values))
        }

    def distances(self, point):
        """Return the squared distance from the point to each row, with each numeric param scaled to a span of one."""
        total = numpy.zeros(len(self.curves))
        for name, value in point.items():
            if name in self._numeric_columns:
                column = self._numeric_columns[name]
                total += ((column.values - column.transform(value)) / column.span) ** 2
            else:
                total += [0.0 if other == value else CATEGORY_MISMATCH for other in self.params[name]]
        return total

    def regret(self, loss):
        """Return 0 for the table's best loss, 1 for its median row's or worse, and a linear scale between."""
        best = self._best_losses[0]
        median = statistics.median(filter(math.isfinite, self._best_losses))
        return min((loss - best) / (median - best or 1), 1)

    def shuffled(self, seed):
        """Return a copy in which each curve belongs to another row's params."""
        other = copy.copy(self)
        other.curves = random.Random(seed).sample(self.curves, len(self.curves))
        return other


def _axis(values):
    """Return the axis of a spec that covers one param's values."""
    distinct = list(dict.fromkeys(values))
    if not all(map(is_number, values)):
        return {"choice": distinct}
    if len(distinct) <= MAX_CHOICES:
        return {"choice": sorted(distinct)}
    form = "loguniform" if min(values) > 0 else "uniform"
    return {form: [min(values), max(values)]}


def _numeric_column(values):
    transform = numpy.log if min(values) > 0 else numpy.asarray
    transformed = transform(values)
    return _NumericColumn(transform=transform, values=transformed, span=numpy.ptp(transformed) or 1)


class Replay:
    """Hands out each row of a table once, and counts every point of a curve that is looked at.

    It ends once the target is reached and `min_runs` whole runs are spent, or else after `max_runs` of them.

    Attributes:
        trace: The row of each point that has been looked at.
        cost: The number of points until the target was reached, or None while it has not been.
    """

    def __init__(self, table, min_runs=0, max_runs=MAX_RUNS):
        self.table = table
        self.trace = []
        self.cost = None
        self._best_so_far = []  # after each point
        self._min_points = round(min_runs * table.length)
        self._max_points = round(max_runs * table.length)
        self._is_row_taken = numpy.zeros(len(table.curves), bool)

    def take_nearest_row(self, point):
        """Return the index of the unused row that is nearest to the point, and mark it as used."""
        if self._is_row_taken.all():
            raise ReplayOver
        row = int(numpy.where(self._is_row_taken, numpy.inf, self.table.distances(point)).argmin())
        self._is_row_taken[row] = True
        return row

    def evaluate(self, row, step):
        """Return a row's loss at a step, counted from 1. Raise ReplayOver if the compute is used up."""
        point_limit = self._min_points if self.cost else self._max_points
        if len(self.trace) >= point_limit:
            raise ReplayOver
        self.trace.append(row)
        loss = self.table.curves[row][step - 1]
        previous_best = self._best_so_far[-1] if self._best_so_far else math.inf
        self._best_so_far.append(min(previous_best, loss))
        if not self.cost and loss <= self.table.target:
            self.cost = len(self.trace)
        return loss

    @property
    def capped_cost(self):
        """The cost, or the table's cap if the target was never reached."""
        return self.cost or self.table.cap

    def regrets(self):
        """Return the regret at each of REGRET_MARKS, or at the end of the replay if that came first."""
        regrets = []
        for runs in REGRET_MARKS:
            best_until_mark = self._best_so_far[: round(runs * self.table.length)]
            regrets.append(self.table.regret(best_until_mark[-1]))
        return regrets


def read(name):
    """Return the table in a file, or a generated one. A `shuffled:` prefix is dropped, for the caller to act on."""
    name = name.removeprefix("shuffled:")
    if name.startswith("generated:"):
        return Table(curves.generate(name.removeprefix("generated:")))
    with gzip.open(name) as file:
        return Table(json.load(file))
