"""Divides layers among devices by one of the three methods of `pipeline.allocation`. Nothing here needs torch."""

import itertools

from orchestrator.core.errors import TrialError
from orchestrator.training.pipeline import solver
from orchestrator.training.pipeline.partition import MIB, Partition, PartitionProblem, Slice

MAX_ROUNDS = 1000  # in which `dynamic` moves its cuts


class DoesNotFit(TrialError):
    """The allocation finds no split that the devices' memory holds."""


def allocate(problem: PartitionProblem, allocation: str, time_limit: float = 10.0) -> Partition:
    """Return the partition that a method finds, or raise DoesNotFit.

    `even` gives each device equally many layers. `dynamic` starts from there, and shifts layers between neighbours.
    `optimal` searches all cuts and all orders of the devices, for at most `time_limit` seconds.
    """
    proven = False
    if allocation == "even":
        stages = _stages_between(_even_cuts(problem))
        for stage in stages:
            if not problem.fits(stage):
                needed = _format_mib(problem.size(stage))
                available = _format_mib(problem.memory_limits[stage.device])
                raise _does_not_fit(problem, f"`even` puts {needed} on worker {stage.device}, which has {available}")
    elif allocation == "dynamic":
        stages = _balance_neighbours(problem)
        if not stages:
            raise _does_not_fit(problem, "`dynamic` finds no split that fits the workers in their order")
    else:
        stages, proven = solver.solve(problem, time_limit, _balance_neighbours(problem))
        if not stages:
            raise _does_not_fit(problem, "no split fits" if proven else "no split was found within pipeline.time_limit")
    return Partition(
        allocation=allocation,
        stages=stages,
        costs=[problem.cost(stage) for stage in stages],
        lower_bound=problem.lower_bound,
        proven=proven,
    )


def _stages_between(cuts: list[int]) -> list[Slice]:
    """Return the stages in which device n has the layers from cut n to cut n + 1, leaving out those with no layer."""
    ranges = enumerate(itertools.pairwise(cuts))
    return [Slice(device=device, start=start, stop=stop) for device, (start, stop) in ranges if start < stop]


def _even_cuts(problem: PartitionProblem) -> list[int]:
    """Return the cuts, from 0 to the end, that give each device equally many layers, or the first ones one more."""
    each, extra = divmod(problem.layers, problem.devices)
    return [device * each + min(device, extra) for device in range(problem.devices + 1)]


def _fitting_cuts(problem: PartitionProblem) -> list[int] | None:
    """Return cuts that are as near to the even ones as the devices' memory allows, with the devices in rank order.

    Return None if the model does not fit with the devices in that order.
    """
    earliest_cuts = [problem.layers]  # for each cut, the first place from which the later devices can hold the rest
    for device in reversed(range(problem.devices)):
        earliest_cuts.insert(0, problem.earliest_start(device, earliest_cuts[0]))
    if earliest_cuts[0] > 0:
        return None
    even_cuts = _even_cuts(problem)
    cuts = [0]
    for device in range(problem.devices):
        start = cuts[-1]
        wanted_stop = max(even_cuts[device + 1], earliest_cuts[device + 1], start + 1)
        cuts.append(min(wanted_stop, problem.furthest_stop(device, start)))
    return cuts


def _balance_neighbours(problem: PartitionProblem) -> list[Slice]:
    """Return the `dynamic` split, which moves cuts a layer at a time while that helps. It is empty if none fits."""
    cuts = _fitting_cuts(problem)
    if cuts is None:
        return []
    for _ in range(MAX_ROUNDS):
        cuts_before = list(cuts)
        for index in range(1, len(cuts) - 1):
            cuts[index] = _improved_cut(problem, cuts, index)
        if cuts == cuts_before:
            break
    return _stages_between(cuts)


def _improved_cut(problem: PartitionProblem, cuts: list[int], index: int) -> int:
    """Return the new place of `cuts[index]`.

    The cut moves by one layer if that speeds up the slower of the two stages beside it, and both still fit and have a
    layer. Otherwise it stays where it is.
    """
    previous_cut, current_cut, next_cut = cuts[index - 1 : index + 2]

    def stages_beside(cut: int) -> list[Slice]:
        return [Slice(device=index - 1, start=previous_cut, stop=cut), Slice(device=index, start=cut, stop=next_cut)]

    for cut in (current_cut - 1, current_cut + 1):
        stages = stages_beside(cut)
        is_allowed = previous_cut < cut < next_cut and all(problem.fits(stage) for stage in stages)
        if is_allowed and problem.slowest(stages) < problem.slowest(stages_beside(current_cut)):
            return cut
    return current_cut


def _format_mib(size: float) -> str:
    return f"{size / MIB:,.2f} MiB" if size < 100 * MIB else f"{size / MIB:,.0f} MiB"


def _does_not_fit(problem: PartitionProblem, reason: str) -> DoesNotFit:
    """Return an error that gives the reason, what the model needs and what the workers have."""
    largest_layer = max(after - before for before, after in itertools.pairwise(problem.size_before))
    return DoesNotFit(
        f"The model does not fit: {reason}. "
        f"It needs {_format_mib(problem.size_before[-1])}, and {_format_mib(largest_layer)} for its largest layer. "
        f"The workers have {_format_mib(sum(problem.memory_limits))}, "
        f"and the largest {_format_mib(max(problem.memory_limits))}. "
        "Lower train.micro_batch_size, add workers or memory, or see pipeline.allocation."
    )
