"""The split with the fastest slowest stage, over all cuts and all orders of the devices.

A bisection asks whether a bound on a stage's cost can be met. Being further along never hurts, so the answer
needs only the furthest layer that each set of devices reaches. Those sets are built up one device at a time.
Where there are too many, only the most promising go on, and a "no" is then no proof.
"""

import math
import time
from typing import NamedTuple

import numpy

from orchestrator.training.pipeline.partition import PartitionProblem, Slice

WIDTHS = (16, 256, 4096, 65536)  # sets kept of each size, in ever more thorough searches
MOST_MOVES = 2**19  # looked at in one go, which bounds the memory and the time between looks at the clock
TOLERANCE = 1e-9


class Solution(NamedTuple):
    stages: list[Slice]  # empty if none were found
    proven: bool


def solve(problem: PartitionProblem, time_limit: float, known: list[Slice]) -> Solution:
    """`known` is a split to beat, if there is one."""
    search = _Search(problem, time.monotonic() + 0.9 * time_limit)
    best, floor = known, problem.lower_bound  # nothing below the floor is possible
    for width in (min(width, MOST_MOVES // len(search.kinds)) for width in WIDTHS):
        if not best:
            best, impossible = search.within(math.inf, width)
            if not best and impossible:
                return Solution([], True)
        low = floor
        while best and low < (high := problem.slowest(best)) * (1 - TOLERANCE) and not search.late():
            bound = (low + high) / 2
            stages, sure = search.within(bound, width)
            if stages and problem.slowest(stages) < high:
                best = stages
            else:
                low = search.next_cost(bound)
                floor = low if sure else floor
        if best and floor >= problem.slowest(best) * (1 - TOLERANCE):
            return Solution(best, True)
    return Solution(best, False)


class _Search:
    def __init__(self, problem: PartitionProblem, deadline: float) -> None:
        self.layers, self.deadline = problem.layers, deadline
        alike: dict[tuple[float, int], list[int]] = {}
        for device, (seconds, limit) in enumerate(zip(problem.times, problem.limits, strict=True)):
            alike.setdefault((seconds, min(limit, problem.size_before[-1])), []).append(device)
        self.kinds = list(alike.values())  # identical devices are counted, and not told apart
        self.times = numpy.array([seconds for seconds, _ in alike], dtype=float)[:, None]
        self.work = numpy.array(problem.work_before)
        self.slack = 1e-13 * self.work[-1]  # for the rounding in differences of those sums
        starts = range(self.layers + 1)
        self.room = numpy.array([[problem.furthest_stop(kind[0], start) for start in starts] for kind in self.kinds])
        # A set of devices goes by the sum of their 64-bit tags, however many kinds there are.
        self.tags = numpy.random.default_rng(0).integers(2**64, size=len(self.kinds), dtype=numpy.uint64)

    def late(self) -> bool:
        return time.monotonic() > self.deadline

    def _affordable(self, bound: float) -> numpy.ndarray:
        """For each kind and first layer, the end of the longest slice that costs no more than this."""
        return numpy.searchsorted(self.work, self.work + bound / self.times + self.slack, side="right") - 1

    def next_cost(self, bound: float) -> float:
        """The lowest cost above this that any slice has. No bound in between changes the answer."""
        return float((self.times * (numpy.append(self.work, math.inf)[self._affordable(bound) + 1] - self.work)).min())

    def within(self, bound: float, width: int) -> Solution:
        reach = numpy.minimum(self._affordable(bound), self.room)
        most = (self.work[reach] - self.work).max(axis=1)  # the work that a kind takes where it suits best
        free = numpy.array([[len(kind) for kind in self.kinds]], dtype=numpy.int32)
        at, tags, spare = numpy.zeros(1, dtype=int), numpy.zeros(1, dtype=numpy.uint64), free @ most
        trail, complete = [], True
        while len(at):
            if self.late() and (bound < math.inf or width > WIDTHS[0]):  # a quick look for any split always runs
                return Solution([], False)
            parent, kind = numpy.nonzero(free)
            stop = reach[kind, at[parent]]
            # The work to spare if every free device took its most. Below zero, the end is out of reach.
            margin = self.work[stop] + spare[parent] - most[kind] - self.work[-1]
            moves = numpy.flatnonzero((stop > at[parent]) & (margin >= -TOLERANCE * self.work[-1]))
            moves = moves[numpy.argsort(-stop[moves], kind="stable")]
            if len(moves) and stop[moves[0]] == self.layers:
                trail.append((parent[moves[:1]], kind[moves[:1]], stop[moves[:1]]))
                return Solution(self._trace(trail), True)
            moves = moves[numpy.unique(tags[parent[moves]] + self.tags[kind[moves]], return_index=True)[1]]
            if len(moves) > width:
                moves, complete = moves[numpy.argpartition(-margin[moves], width)[:width]], False
            parent, kind, at = parent[moves], kind[moves], stop[moves]
            free, tags, spare = free[parent], tags[parent] + self.tags[kind], spare[parent] - most[kind]
            free[numpy.arange(len(kind)), kind] -= 1
            trail.append((parent, kind, at))
        return Solution([], complete)

    def _trace(self, trail: list[tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]]) -> list[Slice]:
        row, choices = 0, []
        for parents, kinds, stops in reversed(trail):
            choices.append((int(kinds[row]), int(stops[row])))
            row = parents[row]
        unused = [iter(kind) for kind in self.kinds]
        stages: list[Slice] = []
        for kind, stop in reversed(choices):
            stages.append(Slice(next(unused[kind]), stages[-1].stop if stages else 0, stop))
        return stages
