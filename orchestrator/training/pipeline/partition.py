"""Layers to divide among devices, and a division of them."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20


class Slice(NamedTuple):
    """A stage: the layers from `start` up to, but without, `stop`."""

    device: int
    start: int
    stop: int


class PartitionProblem:
    def __init__(
        self, work: Sequence[float], sizes: Sequence[int], times: Sequence[float], limits: Sequence[int]
    ) -> None:
        """Each layer's work and bytes, and each device's seconds for a unit of work and its bytes."""
        self.layers, self.times, self.limits = len(work), list(times), list(limits)
        self.work_before = [0.0, *itertools.accumulate(work)]
        self.size_before = [0, *itertools.accumulate(sizes)]

    def cost(self, part: Slice) -> float:
        return self.times[part.device] * (self.work_before[part.stop] - self.work_before[part.start])

    def size(self, part: Slice) -> int:
        return self.size_before[part.stop] - self.size_before[part.start]

    def fits(self, part: Slice) -> bool:
        return self.size(part) <= self.limits[part.device]

    def slowest(self, parts: Sequence[Slice]) -> float:
        return max(map(self.cost, parts))

    def furthest_stop(self, device: int, start: int) -> int:
        return bisect.bisect_right(self.size_before, self.size_before[start] + self.limits[device]) - 1

    def earliest_start(self, device: int, stop: int) -> int:
        return bisect.bisect_left(self.size_before, self.size_before[stop] - self.limits[device])

    @property
    def lower_bound(self) -> float:
        """What every stage would cost if layers could be cut anywhere."""
        return self.work_before[-1] / sum(1 / time for time in self.times)


@dataclass(frozen=True)
class Partition:
    allocation: str
    stages: list[Slice]  # in the model's order. A device that is not among them is idle
    costs: list[float]
    lower_bound: float
    proven: bool  # that no plan has a faster slowest stage

    @property
    def slowest(self) -> float:
        return max(self.costs)

    @property
    def gap(self) -> float:
        """How far the slowest stage lies above the lower bound, as a share of it."""
        return self.slowest / self.lower_bound - 1 if self.lower_bound else 0.0

    def step_time(self, micro_batches: int) -> float:
        """The first micro-batch passes every stage, and the others follow at the pace of the slowest."""
        return sum(self.costs) + (micro_batches - 1) * self.slowest
