"""Serves recorded learning curves in place of training.

A table is gzip JSON, {metric, goal, rows: [{params, curve}]}, with null where a run diverged. A row may also hold
`epochs`, the compute spent at each point, and `test`, the curve on a second validation set. A table may name its
`log_axes`.
"""

import copy
import functools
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
    transform: Callable  # the logarithm or the identity
    values: numpy.ndarray  # of all rows, transformed
    span: float


class Lead(NamedTuple):
    """A point of a curve that was better than all before it."""

    spent: float  # the compute of the whole search by then
    row: int
    step: int
    loss: float


class Table:
    """Recorded curves, as losses, with a search space that covers their params.

    Attributes:
        target: The loss that the best 1% of the rows reach.
        compute: For each row, the compute spent up to each point. Without `epochs`, each point costs one.
        length: The mean compute of a row, which counts as one whole run.
        can_pause: Whether its runs act as code that saves and resumes.
        cap: The cost of a search that never reaches the target.
    """

    def __init__(self, data):
        sign = 1 if data["goal"].startswith("min") else -1
        rows = data["rows"]
        self.curves = [[math.nan if value is None else sign * value for value in row["curve"]] for row in rows]
        self.params = {name: [row["params"][name] for row in rows] for name in rows[0]["params"]}
        self._best_losses = sorted(min(filter(math.isfinite, curve), default=math.inf) for curve in self.curves)
        self.target = self._best_losses[math.ceil(len(rows) / 100) - 1]
        self.compute = [row.get("epochs") or range(1, len(row["curve"]) + 1) for row in rows]
        self.length = statistics.fmean(compute[-1] for compute in self.compute)
        self.can_pause = True
        self.cap = round(MAX_RUNS * self.length)
        self._second_curves = [[sign * (value or math.nan) for value in row.get("test", ())] for row in rows]
        self.space = {}
        self._numeric_columns = {}
        for name, values in self.params.items():
            if not all(map(is_number, values)):
                self.space[name] = {"choice": list(dict.fromkeys(values))}
                continue
            is_log = name in data["log_axes"] if "log_axes" in data else min(values) > 0
            self.space[name] = _numeric_axis(values, is_log, keeps_integers="log_axes" in data)
            self._numeric_columns[name] = _numeric_column(values, is_log)

    def judged_loss(self, row, step):
        """Return the loss by which a winning point is judged: that on the second validation set, if there is one."""
        return (self._second_curves[row] or self.curves[row])[step - 1]

    @functools.cached_property
    def top_loss(self):
        """The mean judged loss of the best 1% of the rows, each at its best point."""
        best_points = []
        for row, curve in enumerate(self.curves):
            finite = [(loss, row, step) for step, loss in enumerate(curve, 1) if math.isfinite(loss)]
            if finite:
                best_points.append(min(finite))
        top = sorted(best_points)[: math.ceil(len(self.curves) / 100)]
        return statistics.fmean(self.judged_loss(row, step) for _, row, step in top)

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
        order = random.Random(seed).sample(range(len(self.curves)), len(self.curves))
        other.curves = [self.curves[row] for row in order]
        other.compute = [self.compute[row] for row in order]
        other._second_curves = [self._second_curves[row] for row in order]
        return other


def _numeric_axis(values, is_log, keeps_integers):
    """Return the axis of a spec that covers one numeric param's values."""
    distinct = sorted(set(values))
    if len(distinct) <= MAX_CHOICES:
        return {"choice": distinct}
    form = "int" if keeps_integers and all(isinstance(value, int) for value in values) else "uniform"
    return {f"log{form}" if is_log else form: [distinct[0], distinct[-1]]}


def _numeric_column(values, is_log):
    transform = numpy.log if is_log else numpy.asarray
    transformed = transform(values)
    return _NumericColumn(transform=transform, values=transformed, span=numpy.ptp(transformed) or 1)


class Replay:
    """Hands out each row of a table once, and counts every point of a curve that is looked at.

    It ends once the target is reached and `min_runs` whole runs are spent, or else after `max_runs` of them.

    Attributes:
        trace: The row of each point that has been looked at.
        spent: The compute of those points.
        cost: The compute until the target was reached, or None while it has not been.
        points_to_target: The length of the trace at that moment.
        leads: Each point that was the best so far.
    """

    def __init__(self, table, min_runs=0, max_runs=MAX_RUNS):
        self.table = table
        self.trace = []
        self.cost = None
        self.points_to_target = None
        self.spent = 0
        self.leads = []
        self._min_compute = round(min_runs * table.length)
        self._max_compute = round(max_runs * table.length)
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
        if self.spent >= (self._min_compute if self.cost else self._max_compute):
            raise ReplayOver
        compute = self.table.compute[row]
        self.spent += compute[step - 1] - (compute[step - 2] if step > 1 else 0)
        self.trace.append(row)
        loss = self.table.curves[row][step - 1]
        if loss < (self.leads[-1].loss if self.leads else math.inf):
            self.leads.append(Lead(spent=self.spent, row=row, step=step, loss=loss))
        if not self.cost and loss <= self.table.target:
            self.cost = self.spent
            self.points_to_target = len(self.trace)
        return loss

    @property
    def capped_cost(self):
        """The cost, or the table's cap if the target was never reached."""
        return self.cost or self.table.cap

    def regrets(self):
        """Return the regret at each of REGRET_MARKS, or at the end of the replay if that came first."""
        leads = [self.lead_after(runs) for runs in REGRET_MARKS]
        return [self.table.regret(lead.loss if lead else math.inf) for lead in leads]

    def lead_after(self, runs):
        """Return the best point after so many whole runs of compute, or None if there was none yet."""
        limit = round(runs * self.table.length, 6)
        return next((lead for lead in reversed(self.leads) if lead.spent <= limit), None)


def read(name):
    """Return the table in a file, or a generated one. A `shuffled:` prefix is dropped, for the caller to act on."""
    name = name.removeprefix("shuffled:")
    if name.startswith("generated:"):
        return Table(curves.generate(name.removeprefix("generated:")))
    with gzip.open(name) as file:
        return Table(json.load(file))
