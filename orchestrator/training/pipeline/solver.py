"""Finds the split with the fastest slowest stage, over all cuts and all orders of the devices.

A bisection asks whether there is a split in which no stage costs more than some bound, and a beam search answers. The
search extends partial splits by one stage at a time, which is called a move. Having placed more layers never hurts, so
of the partial splits that use the same set of devices it keeps only the one that has placed the most. If more sets
remain than the beam's width, only the most promising are kept. Finding no split then does not prove that there is none.
"""

import math
import time
from typing import NamedTuple

import numpy

from orchestrator.training.pipeline.partition import PartitionProblem, Slice

BEAM_WIDTHS = (16, 256, 4096, 65536)  # how many sets of each size are kept, in ever more thorough searches
MAX_MOVES = 2**19  # in one round of the search. This bounds its memory, and the time between checks of the deadline
SHARE_OF_TIME_LIMIT = 0.9  # after which the search stops, so that the moves under way can finish in time
TOLERANCE = 1e-9


class Solution(NamedTuple):
    """The result of a search."""

    stages: list[Slice]  # empty if none were found
    proven: bool  # whether a more thorough search could not change the answer


def solve(problem: PartitionProblem, time_limit: float, known_stages: list[Slice]) -> Solution:
    """Return the best split that can be found within the time limit. `known_stages` is a split to beat, or empty."""
    search = _BeamSearch(problem, deadline=time.monotonic() + SHARE_OF_TIME_LIMIT * time_limit)
    best = known_stages
    proven_low = problem.lower_bound  # no split can have a faster slowest stage than this
    for wanted_width in BEAM_WIDTHS:
        beam_width = min(wanted_width, MAX_MOVES // len(search.devices_by_kind))
        if not best:
            any_split = search.find_split(math.inf, beam_width)
            if not any_split.stages:
                if any_split.proven:
                    return any_split
                continue
            best = any_split.stages
        best, proven_low = _bisect(problem, search, beam_width, best, proven_low)
        if proven_low >= problem.slowest(best) * (1 - TOLERANCE):
            return Solution(stages=best, proven=True)
    return Solution(stages=best, proven=False)


def _bisect(
    problem: PartitionProblem, search: "_BeamSearch", beam_width: int, best: list[Slice], proven_low: float
) -> tuple[list[Slice], float]:
    """Improve on the best split at one beam width. Return the new best split, and the new proven lower bound."""
    low = proven_low  # `low` rises after every failed search, but `proven_low` only after an exhaustive one
    high = problem.slowest(best)
    while low < high * (1 - TOLERANCE) and not search.is_out_of_time():
        bound = (low + high) / 2
        solution = search.find_split(bound, beam_width)
        if solution.stages and problem.slowest(solution.stages) < high:
            best = solution.stages
            high = problem.slowest(best)
        else:
            low = search.next_cost_above(bound)
            if solution.proven:
                proven_low = low
    return best, proven_low


class _Moves(NamedTuple):
    """Ways to add one more stage, as parallel arrays with one item for each."""

    parents: numpy.ndarray  # the partial split that it extends, as an index into the beam before it
    kinds: numpy.ndarray  # the kind of device that takes the new stage
    stops: numpy.ndarray  # where the new stage ends

    def select(self, indices: numpy.ndarray) -> "_Moves":
        return _Moves(parents=self.parents[indices], kinds=self.kinds[indices], stops=self.stops[indices])


class _Beam(NamedTuple):
    """Partial splits that have equally many stages, as parallel arrays with one item for each."""

    stops: numpy.ndarray  # how many layers it has placed
    free_devices: numpy.ndarray  # a row with the number of unused devices of each kind
    free_capacity: numpy.ndarray  # the most work that those devices could still take
    tags: numpy.ndarray  # identifies the set of devices that it has used


class _BeamSearch:
    """Looks for a split in which no stage costs more than a bound.

    Devices with the same speed and memory are of one kind. They are counted, and not told apart.
    """

    def __init__(self, problem: PartitionProblem, deadline: float) -> None:
        self._layers = problem.layers
        self._deadline = deadline
        model_size = problem.size_before[-1]
        devices_by_traits: dict[tuple[float, int], list[int]] = {}
        for device in range(problem.devices):
            useful_memory = min(problem.memory_limits[device], model_size)
            devices_by_traits.setdefault((problem.seconds_per_work[device], useful_memory), []).append(device)
        self.devices_by_kind = list(devices_by_traits.values())
        self._seconds_per_work = numpy.array([seconds for seconds, _ in devices_by_traits], dtype=float)[:, None]
        self._work_before = numpy.array(problem.work_before)
        self._total_work = self._work_before[-1]
        self._rounding_slack = 1e-13 * self._total_work  # for differences of those prefix sums
        # For each kind and each first layer, the stop of the longest slice that fits into memory.
        starts = range(problem.layers + 1)
        self._stops_by_memory = numpy.array(
            [[problem.furthest_stop(devices[0], start) for start in starts] for devices in self.devices_by_kind]
        )
        # A set of devices is identified by the sum of their random 64-bit tags, however many kinds there are.
        self._tags = numpy.random.default_rng(0).integers(2**64, size=len(self.devices_by_kind), dtype=numpy.uint64)

    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _stops_by_cost(self, bound: float) -> numpy.ndarray:
        """Return, for each kind and each first layer, the stop of the longest slice that costs at most `bound`."""
        affordable_work = self._work_before + bound / self._seconds_per_work + self._rounding_slack
        return numpy.searchsorted(self._work_before, affordable_work, side="right") - 1

    def next_cost_above(self, bound: float) -> float:
        """Return the lowest cost above `bound` that any slice has. No bound in between gives another answer."""
        one_layer_further = self._stops_by_cost(bound) + 1
        work = numpy.append(self._work_before, math.inf)[one_layer_further] - self._work_before
        return float((self._seconds_per_work * work).min())

    def find_split(self, bound: float, beam_width: int) -> Solution:
        """Return a split in which every stage fits into its device and costs at most `bound`, if one is found."""
        furthest_stops = numpy.minimum(self._stops_by_cost(bound), self._stops_by_memory)
        # The most work that a device of each kind can take, at the place in the model that suits it best.
        capacities = (self._work_before[furthest_stops] - self._work_before).max(axis=1)
        # The narrowest search for any split that fits is quick, so it runs even after the deadline.
        ignores_deadline = bound == math.inf and beam_width <= BEAM_WIDTHS[0]
        beam = self._initial_beam(capacities)
        history: list[_Moves] = []
        is_exhaustive = True
        while len(beam.stops):
            if self.is_out_of_time() and not ignores_deadline:
                return Solution(stages=[], proven=False)
            parents, kinds = numpy.nonzero(beam.free_devices)
            starts = beam.stops[parents]
            moves = _Moves(parents=parents, kinds=kinds, stops=furthest_stops[kinds, starts])
            # This is the work to spare if every free device took its most. Below zero, the end is out of reach.
            margins = (
                self._work_before[moves.stops] + beam.free_capacity[parents] - capacities[kinds] - self._total_work
            )
            # Keep the moves that place at least one layer, and after which the end may still be reached.
            chosen = numpy.flatnonzero((moves.stops > starts) & (margins >= -TOLERANCE * self._total_work))
            chosen = chosen[numpy.argsort(-moves.stops[chosen], kind="stable")]  # the furthest come first
            if len(chosen) and moves.stops[chosen[0]] == self._layers:
                return Solution(stages=self._trace_back([*history, moves.select(chosen[:1])]), proven=True)

            # Of the moves that end with the same set of devices, only the furthest goes on.
            tags = beam.tags[parents[chosen]] + self._tags[kinds[chosen]]
            _, first_with_tag = numpy.unique(tags, return_index=True)
            chosen = chosen[first_with_tag]
            if len(chosen) > beam_width:
                chosen = chosen[numpy.argpartition(-margins[chosen], beam_width)[:beam_width]]
                is_exhaustive = False
            history.append(moves.select(chosen))
            beam = self._advance(beam, history[-1], capacities)
        return Solution(stages=[], proven=is_exhaustive)

    def _initial_beam(self, capacities: numpy.ndarray) -> _Beam:
        """Return a beam with the one partial split that has no stage yet."""
        free_devices = numpy.array([[len(devices) for devices in self.devices_by_kind]], dtype=numpy.int32)
        return _Beam(
            stops=numpy.zeros(1, dtype=int),
            free_devices=free_devices,
            free_capacity=free_devices @ capacities,
            tags=numpy.zeros(1, dtype=numpy.uint64),
        )

    def _advance(self, beam: _Beam, moves: _Moves, capacities: numpy.ndarray) -> _Beam:
        """Return the beam of the partial splits that these moves lead to."""
        free_devices = beam.free_devices[moves.parents]
        free_devices[numpy.arange(len(moves.kinds)), moves.kinds] -= 1
        return _Beam(
            stops=moves.stops,
            free_devices=free_devices,
            free_capacity=beam.free_capacity[moves.parents] - capacities[moves.kinds],
            tags=beam.tags[moves.parents] + self._tags[moves.kinds],
        )

    def _trace_back(self, history: list[_Moves]) -> list[Slice]:
        """Return the stages that lead to the last round's first move, given the moves that each round has kept."""
        kinds_and_stops: list[tuple[int, int]] = []
        index = 0
        for moves in reversed(history):
            kinds_and_stops.insert(0, (int(moves.kinds[index]), int(moves.stops[index])))
            index = moves.parents[index]
        unused_devices = [iter(devices) for devices in self.devices_by_kind]
        stages: list[Slice] = []
        start = 0
        for kind, stop in kinds_and_stops:
            stages.append(Slice(device=next(unused_devices[kind]), start=start, stop=stop))
            start = stop
        return stages
