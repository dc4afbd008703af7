"""Recorded learning curves in place of training.

A table is gzip JSON, {metric, goal, rows: [{params, curve}]}, with null where a run diverged.
"""

import copy
import gzip
import json
import math
import random
import statistics

import numpy

from benchmarks import curves
from orchestrator.core.values import is_number

CAP = 200  # mean curve lengths
MARKS = (5, 10, 20)  # whole runs of compute, after which the regret is taken


class Over(Exception):
    pass


class Table:
    def __init__(self, data):
        sign = 1 if data["goal"].startswith("min") else -1
        self.curves = [[math.nan if x is None else sign * x for x in row["curve"]] for row in data["rows"]]
        self.params = {name: [row["params"][name] for row in data["rows"]] for name in data["rows"][0]["params"]}
        self.bests = sorted(min((x for x in curve if math.isfinite(x)), default=math.inf) for curve in self.curves)
        self.target = self.bests[math.ceil(len(self.bests) / 100) - 1]
        self.length = statistics.fmean(map(len, self.curves))
        self.cap = round(CAP * self.length)
        self.space, self.scales = {}, {}
        for name, values in self.params.items():
            distinct, numeric = list(dict.fromkeys(values)), all(map(is_number, values))
            log = numeric and min(values) > 0
            if numeric and len(distinct) > 10:
                self.space[name] = {"loguniform" if log else "uniform": [min(values), max(values)]}
            else:
                self.space[name] = {"choice": sorted(distinct) if numeric else distinct}
            if numeric:
                transform = numpy.log if log else numpy.asarray
                self.scales[name] = transform, transform(values), numpy.ptp(transform(values)) or 1

    def distances(self, point):
        total = numpy.zeros(len(self.curves))
        for name, value in point.items():
            if name in self.scales:
                transform, column, span = self.scales[name]
                total += ((column - transform(value)) / span) ** 2
            else:
                total += [1e6 * (other != value) for other in self.params[name]]
        return total

    def regret(self, value):
        """0 at the table's best value, and 1 at its median row's or worse."""
        best, median = self.bests[0], statistics.median(x for x in self.bests if x < math.inf)
        return min((value - best) / (median - best or 1), 1)

    def shuffled(self, seed):
        """With each curve under another row's params."""
        other = copy.copy(self)
        other.curves = random.Random(seed).sample(self.curves, len(self.curves))
        return other


class Replay:
    """Hands out each row once, and counts every point that is looked at.

    It ends once the target is reached and `least` whole runs are spent, or after `most` of them.
    """

    def __init__(self, table, least=0, most=CAP):
        self.table, self.trace, self.bests, self.cost = table, [], [], None
        self.least, self.most = (round(runs * table.length) for runs in (least, most))
        self.tried = numpy.zeros(len(table.curves), bool)

    @property
    def over(self):
        return len(self.trace) >= (self.least if self.cost else self.most)

    def row(self, point):
        if self.tried.all():
            raise Over
        row = int(numpy.where(self.tried, numpy.inf, self.table.distances(point)).argmin())
        self.tried[row] = True
        return row

    def evaluate(self, row, step):
        if self.over:
            raise Over
        self.trace.append(row)
        value = self.table.curves[row][step - 1]
        self.bests.append(min(self.bests[-1] if self.bests else math.inf, value))
        if not self.cost and value <= self.table.target:
            self.cost = len(self.trace)
        return value

    def regrets(self):
        return [self.table.regret(self.bests[: round(runs * self.table.length)][-1]) for runs in MARKS]


def read(name):
    """`shuffled:` before a name gives the same table, and the caller shuffles it for each seed."""
    name = name.removeprefix("shuffled:")
    if name.startswith("generated:"):
        return Table(curves.generate(name.partition(":")[2]))
    with gzip.open(name) as file:
        return Table(json.load(file))
