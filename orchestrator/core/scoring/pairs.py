"""Compares configurations by pairs, which are their losses on the same seed or fold.

The intervals hold together: they allow for the number of comparisons, and for a race's looks after each round.
"""

import math
import statistics
from collections.abc import Sequence

from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.intervals import Interval, critical_t, degrees_of_freedom, standard_error
from orchestrator.core.scoring.noise import Noise, ReplicateLosses, noise_of_gaps

CLAIM_ERROR_RATE = 0.035  # below the 5% that is promised, since real noise is not quite normal
POOLED_CONFIGURATIONS = 5  # only the best are pooled, since a bad configuration is often far noisier
ROUNDING = 1e-9  # a spread below this share of the gap is none
# A race looks after every round, but goes on for the sake of a claim only where the gap is wide. So its looks add far
# less than they would to a test that is repeated until it passes. benchmarks/answers.py measures what they add.
RACE_LOOKS = 2


def replicate_losses(configuration: ScoredConfiguration, replicates: Replicates) -> dict[int, float]:
    """Return the losses that count towards a configuration's mean, by their replicates' places in the order."""
    losses = {}
    for member in configuration.counted:
        position = replicates.position_of(member.trial)
        if position is not None and member.losses:
            losses[position] = member.losses[0]
    return losses


def pooled_for_noise(configurations: Sequence[ReplicateLosses]) -> list[ReplicateLosses]:
    """Return the configurations whose repeats show how noisy the contenders are.

    They are the best by their first replicate, since the ones with the best means are those that had no bad run.
    """
    repeated = [losses for losses in configurations if len(losses) > 1]
    return sorted(repeated, key=lambda losses: losses[min(losses)])[:POOLED_CONFIGURATIONS]


class PairedComparisons:
    """Gives the intervals of a family of comparisons, such as those of the leader with each of its rivals."""

    def __init__(self, configurations: Sequence[ReplicateLosses], comparisons: int, replicates: Replicates) -> None:
        """Measure the noise among the best of the configurations that are compared."""
        self._replicates = replicates
        self._comparisons = max(comparisons, 1)
        repeated = pooled_for_noise(configurations)
        self._noise = noise_of_gaps(repeated)
        if repeated and not self._noise.degrees_of_freedom:  # no pairs show it, so one configuration's seeds must
            spread = math.sqrt(2) * statistics.stdev(repeated[0].values())
            self._noise = Noise(spread=spread, degrees_of_freedom=len(repeated[0]) - 1)
        self._error_rate = CLAIM_ERROR_RATE
        if replicates.races:
            self._error_rate /= RACE_LOOKS
        if replicates.folds:  # their correction for shared rows is itself only a rule of thumb
            self._error_rate /= 2

    def gap(self, losses: ReplicateLosses, reference: ReplicateLosses) -> Interval | None:
        """Return the interval of one configuration's mean loss less that of another, or None if the noise is unknown.

        The pooled noise gives the interval, since a few pairs say little about their own. Where the two have the same
        three or more replicates, it lies between their own plain t-interval and their own corrected one.
        """
        positions = [position for position in losses if position in reference]
        if not positions or not self._noise.degrees_of_freedom:
            return None
        gaps = [losses[position] - reference[position] for position in positions]
        mean = statistics.fmean(gaps)
        folds = self._replicates.folds
        error_rate = self._error_rate / self._comparisons
        own_spread = statistics.stdev(gaps) if len(gaps) > 1 else 0.0
        if len(gaps) == 2 and own_spread <= ROUNDING * abs(mean):  # two coarse scores can agree by chance
            own_spread = math.hypot(statistics.stdev(losses.values()), statistics.stdev(reference.values()))

        pooled_error = standard_error(max(own_spread, self._noise.spread), len(gaps), folds)
        half_width = critical_t(self._noise.degrees_of_freedom, error_rate) * pooled_error
        if len(gaps) > 2 and len(losses) == len(reference):
            own_error = standard_error(own_spread, len(gaps), folds)
            own_degrees = degrees_of_freedom(len(gaps), folds)
            half_width = min(half_width, critical_t(own_degrees, error_rate) * own_error)
            half_width = max(half_width, critical_t(own_degrees, self._error_rate) * own_error)
        return Interval.around(mean, half_width)
