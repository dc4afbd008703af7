"""Measures how much the gap between two configurations varies from one seed or fold to the next."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A configuration's finite losses on the first objective, each by its replicate's place in the order of replicates.
ReplicateLosses = Mapping[int, float]


class Noise(NamedTuple):
    """A standard deviation, with the degrees of freedom that it was estimated from."""

    spread: float
    degrees_of_freedom: int


def noise_of_gaps(configurations: Sequence[ReplicateLosses]) -> Noise:
    """Return the standard deviation of the gap between two configurations on one replicate, pooled over all of them.

    Each replicate's loss is taken against the configuration's earlier ones (a Helmert contrast), and then against the
    other configurations'. So neither a configuration's quality nor a replicate's difficulty counts as noise.
    """
    contrasts_by_position: dict[int, list[float]] = {}
    for losses in configurations:
        earlier_sum = 0.0
        for position in range(len(losses)):
            if position not in losses:
                break
            if position:
                contrast = (losses[position] - earlier_sum / position) * math.sqrt(position / (position + 1))
                contrasts_by_position.setdefault(position, []).append(contrast)
            earlier_sum += losses[position]
    squares = 0.0
    degrees_of_freedom = 0
    for contrasts in contrasts_by_position.values():
        mean = statistics.fmean(contrasts)
        squares += sum((contrast - mean) * (contrast - mean) for contrast in contrasts)
        degrees_of_freedom += len(contrasts) - 1
    spread = math.sqrt(2 * squares / degrees_of_freedom) if degrees_of_freedom else 0.0
    return Noise(spread=spread, degrees_of_freedom=degrees_of_freedom)
