"""Defines the problem of dividing a model's layers among devices, and a solution to it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20


class Slice(NamedTuple):
    """A stage: a device, and the layers that it runs, from `start` up to but not including `stop`."""

    device: int
    start: int
    stop: int


class PartitionProblem:
    """An ordered list of layers, and the devices that may each take one slice of it.

    Args:
        work: Each layer's work.
        sizes: Each layer's bytes.
        seconds_per_work: Each device's seconds for one unit of work.
        memory_limits: Each device's bytes.
    """

    def __init__(
        self,
        work: Sequence[float],
        sizes: Sequence[int],
        seconds_per_work: Sequence[float],
        memory_limits: Sequence[int],
    ) -> None:
        self.layers = len(work)
        self.devices = len(seconds_per_work)
        self.seconds_per_work = list(seconds_per_work)
        self.memory_limits = list(memory_limits)
        # These are prefix sums: item n is the total of all layers before layer n.
        self.work_before = [0.0, *itertools.accumulate(work)]
        self.size_before = [0, *itertools.accumulate(sizes)]

    def cost(self, stage: Slice) -> float:
        """Return the seconds that a stage takes for one micro-batch."""
        return self.seconds_per_work[stage.device] * (self.work_before[stage.stop] - self.work_before[stage.start])

    def size(self, stage: Slice) -> int:
        """Return the bytes that a stage needs."""
        return self.size_before[stage.stop] - self.size_before[stage.start]

    def fits(self, stage: Slice) -> bool:
        """Tell whether a stage fits into its device's memory."""
        return self.size(stage) <= self.memory_limits[stage.device]

    def slowest(self, stages: Sequence[Slice]) -> float:
        """Return the cost of the slowest of these stages."""
        return max(self.cost(stage) for stage in stages)

    def furthest_stop(self, device: int, start: int) -> int:
        """Return the `stop` of the longest slice with this `start` that fits into a device's memory."""
        return bisect.bisect_right(self.size_before, self.size_before[start] + self.memory_limits[device]) - 1

    def earliest_start(self, device: int, stop: int) -> int:
        """Return the `start` of the longest slice with this `stop` that fits into a device's memory."""
        return bisect.bisect_left(self.size_before, self.size_before[stop] - self.memory_limits[device])

    @property
    def lower_bound(self) -> float:
        """The cost that every stage would have if layers could be cut anywhere. No slowest stage can be faster."""
        return self.work_before[-1] / sum(1 / seconds for seconds in self.seconds_per_work)


@dataclass(frozen=True)
class Partition:
    """A division of the layers into stages."""

    allocation: str  # the method that found it
    stages: list[Slice]  # in the model's order. A device that is not among them is idle
    costs: list[float]  # each stage's seconds for one micro-batch
    lower_bound: float
    proven: bool  # whether it is certain that no other partition has a faster slowest stage

    @property
    def slowest(self) -> float:
        """The cost of the slowest stage."""
        return max(self.costs)

    @property
    def gap(self) -> float:
        """How far the slowest stage lies above the lower bound, as a fraction of that bound."""
        return self.slowest / self.lower_bound - 1 if self.lower_bound else 0.0

    def step_time(self, micro_batches: int) -> float:
        """Return a step's seconds. One micro-batch passes every stage, and the rest follow at the slowest pace."""
        return sum(self.costs) + (micro_batches - 1) * self.slowest
