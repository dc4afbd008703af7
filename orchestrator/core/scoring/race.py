"""Runs the race of `seeds: auto`, which repeats the close contenders until one is left.

In each round the remaining contenders get one more replicate. A contender drops out once it is unlikely to be better
than the leader by more than the tolerance: either it is clearly behind, or the gap does not matter. The rounds are
played again from the stored losses whenever they are asked for, so every rerun decides alike.
"""

import math
import statistics
from collections.abc import Sequence

from orchestrator.core.replicates import MIN_RACE_LENGTH, Replicates
from orchestrator.core.scoring.noise import ReplicateLosses, noise_of_gaps
from orchestrator.core.scoring.pairs import PairedComparisons
from orchestrator.core.scoring.tolerance import in_units

MISS_RATE = 0.05  # the chance that a round drops a contender which is ahead of the leader by the tolerance
# These two are in standard deviations of the gap between two runs.
DEFAULT_TOLERANCE = 0.45
WIDE_GAP = 2.0
ROUNDS_TO_CONFIRM = 6  # the most that a race runs only to prove a wide gap

# The loss of each replicate that has ended, in order. It is None after a failure, and infinite after a divergence.
Results = Sequence[float | None]


def race(contenders: Sequence[Results], replicates: Replicates) -> list[int]:
    """Return how many replicates each contender is owed, as far as the results so far decide that.

    The contenders come in the order of their first losses. The best few stay until they have shown the noise.
    """
    least = replicates.least_in_race
    pilots = range(min(MIN_RACE_LENGTH, len(contenders)))
    owed = [least if index in pilots else 1 for index in range(len(contenders))]
    remaining = list(range(len(contenders)))
    standard_errors = -statistics.NormalDist().inv_cdf(MISS_RATE / max(len(contenders) - 1, 1))
    for length in range(1, replicates.count):
        if any(len(results) < count for results, count in zip(contenders, owed, strict=True)):
            break
        so_far = [_finite_losses(results[:count]) for results, count in zip(contenders, owed, strict=True)]
        spread = noise_of_gaps(so_far).spread
        results = {index: contenders[index][:length] for index in remaining}
        close = _close_to_leader(results, spread, standard_errors, replicates)
        survivors = [index for index in remaining if index in close or (index in pilots and length < least)]
        if len(survivors) > 1 or length < least:
            remaining = survivors
        elif (
            not survivors or length >= ROUNDS_TO_CONFIRM or not _awaits_proof(so_far, survivors[0], spread, replicates)
        ):
            break
        for index in remaining:
            owed[index] = max(owed[index], length + 1)
    return owed


def _close_to_leader(
    results: dict[int, Results], spread: float, standard_errors: float, replicates: Replicates
) -> set[int]:
    """Return the leader, and the contenders that may still be better than it by more than the tolerance."""
    losses = {index: [loss for loss in row if loss is not None] for index, row in results.items()}
    means = {index: statistics.fmean(row) for index, row in losses.items() if row and math.inf not in row}
    if not means:
        return set()
    leader = min(means, key=means.__getitem__)
    tolerance = in_units(replicates.tolerance, means[leader]) if replicates.tolerance else DEFAULT_TOLERANCE * spread
    close = {leader}
    for index, mean in means.items():
        possible_lead = standard_errors * spread / math.sqrt(len(losses[index])) - (mean - means[leader])
        if possible_lead > tolerance:
            close.add(index)
    return close


def _awaits_proof(contenders: Sequence[ReplicateLosses], leader: int, spread: float, replicates: Replicates) -> bool:
    """Tell whether the leader seems far ahead of all, but so few rounds have run that the answer would name a tie."""
    rivals = [losses for index, losses in enumerate(contenders) if index != leader]
    paired = PairedComparisons([contenders[leader], *rivals], comparisons=len(rivals), replicates=replicates)
    gaps = [paired.gap(rival, contenders[leader]) for rival in rivals]
    leads = [gap for gap in gaps if gap]
    seems_far_ahead = all(statistics.fmean(lead) > WIDE_GAP * spread for lead in leads)
    return seems_far_ahead and any(lead.low <= 0 for lead in leads)


def _finite_losses(results: Results) -> ReplicateLosses:
    return {position: loss for position, loss in enumerate(results) if loss is not None and math.isfinite(loss)}
