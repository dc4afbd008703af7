"""The three ways to divide layers among devices. Nothing here needs torch."""

import itertools

from orchestrator.core.errors import TrialError
from orchestrator.training.pipeline import solver
from orchestrator.training.pipeline.partition import MIB, Partition, PartitionProblem, Slice

MOST_ROUNDS = 1000


class DoesNotFit(TrialError):
    """The allocation finds no split that the devices' memory holds."""


def allocate(problem: PartitionProblem, allocation: str, time_limit: float = 10.0) -> Partition:
    proven = False
    if allocation == "even":
        stages = _slices(_even_cuts(problem))
        if full := next((part for part in stages if not problem.fits(part)), None):
            needed, available = _mib(problem.size(full)), _mib(problem.limits[full.device])
            raise _refusal(problem, f"`even` puts {needed} on worker {full.device}, which has {available}")
    elif allocation == "dynamic":
        stages = _dynamic(problem)
        if not stages:
            raise _refusal(problem, "`dynamic` finds no split that fits the workers in their order")
    else:
        stages, proven = solver.solve(problem, time_limit, _dynamic(problem))
        if not stages:
            raise _refusal(problem, "no split fits" if proven else "no split was found within pipeline.time_limit")
    return Partition(allocation, stages, [problem.cost(part) for part in stages], problem.lower_bound, proven)


def _slices(cuts: list[int]) -> list[Slice]:
    return [Slice(device, *ends) for device, ends in enumerate(itertools.pairwise(cuts)) if ends[0] < ends[1]]


def _even_cuts(problem: PartitionProblem) -> list[int]:
    each, extra = divmod(problem.layers, len(problem.times))
    return [device * each + min(device, extra) for device in range(len(problem.times) + 1)]


def _fitting_cuts(problem: PartitionProblem) -> list[int] | None:
    """The even cuts, each shifted no further than memory demands."""
    devices = range(len(problem.times))
    earliest = [problem.layers]  # for each cut, the first place from which the later devices hold the rest
    for device in reversed(devices):
        earliest.insert(0, problem.earliest_start(device, earliest[0]))
    if earliest[0] > 0:
        return None
    cuts = [0]
    for device, even in zip(devices, _even_cuts(problem)[1:], strict=True):
        cuts.append(min(max(even, earliest[device + 1], cuts[-1] + 1), problem.furthest_stop(device, cuts[-1])))
    return cuts


def _dynamic(problem: PartitionProblem) -> list[Slice]:
    """Empty if nothing fits."""
    cuts = _fitting_cuts(problem)
    if cuts is None:
        return []

    def neighbours(at: int, cut: int) -> list[Slice]:
        return [Slice(at - 1, cuts[at - 1], cut), Slice(at, cut, cuts[at + 1])]

    for _ in range(MOST_ROUNDS):
        before = list(cuts)
        for at in range(1, len(cuts) - 1):
            for cut in (cuts[at] - 1, cuts[at] + 1):
                pair = neighbours(at, cut)
                allowed = cuts[at - 1] < cut < cuts[at + 1] and all(map(problem.fits, pair))
                if allowed and problem.slowest(pair) < problem.slowest(neighbours(at, cuts[at])):
                    cuts[at] = cut
                    break
        if cuts == before:
            break
    return _slices(cuts)


def _mib(size: float) -> str:
    return f"{size / MIB:,.2f} MiB" if size < 100 * MIB else f"{size / MIB:,.0f} MiB"


def _refusal(problem: PartitionProblem, reason: str) -> DoesNotFit:
    largest = max(after - before for before, after in itertools.pairwise(problem.size_before))
    return DoesNotFit(
        f"The model does not fit: {reason}. It needs {_mib(problem.size_before[-1])}, and {_mib(largest)} for its "
        f"largest layer. The workers have {_mib(sum(problem.limits))}, and the largest {_mib(max(problem.limits))}. "
        "Lower train.micro_batch_size, add workers or memory, or see pipeline.allocation."
    )
