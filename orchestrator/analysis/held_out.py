"""Estimates a winner's quality from seeds or folds, each of which is scored before it takes part in the choice.

The winner's own mean flatters, since it won partly by luck on those very replicates. So each replicate is scored on the
configuration that the earlier replicates would have chosen. Where the lead never changed hands, that is the winner.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.core.scoring.intervals import Interval, critical_t, degrees_of_freedom, standard_error
from orchestrator.core.scoring.noise import ReplicateLosses
from orchestrator.core.scoring.pairs import PairedComparisons, pooled_for_noise

ESTIMATE_ERROR_RATE = 0.03  # below the 5% that is promised, since a rare bad seed is missing from most samples


@dataclass
class HeldOut:
    """The losses that took no part in choosing the configurations that they are of."""

    losses: dict[int, float]  # by their replicates' places in the order
    contenders: list[ReplicateLosses]  # all that the choice was among, the winner first
    is_all_of_winner: bool

    @property
    def mean(self) -> float:
        """The estimate of the winner's loss."""
        return statistics.fmean(self.losses.values())

    def gap_to(self, reference: "HeldOut", paired: PairedComparisons) -> Interval | None:
        """Return the interval of this loss less another, from the replicates that both have held out."""
        common = sorted(self.losses.keys() & reference.losses.keys())
        own_losses = {position: self.losses[position] for position in common}
        return paired.gap(own_losses, {position: reference.losses[position] for position in common})

    def interval(self, folds: int) -> Interval:
        """Return the interval of the winner's true loss.

        A few runs often hide how noisy a configuration is, so the noise is at least that of the best contenders.
        """
        winner = self.contenders[0]
        variances = [statistics.variance(losses.values()) for losses in pooled_for_noise(self.contenders)]
        spread = math.sqrt(max(statistics.variance(winner.values()), statistics.fmean(variances)))
        critical = critical_t(degrees_of_freedom(len(winner), folds), ESTIMATE_ERROR_RATE)
        half_width = critical * standard_error(spread, len(self.losses), folds)
        # The winner may be better than those that led before it.
        best_case = self.mean if self.is_all_of_winner else min(self.mean, statistics.fmean(winner.values()))
        return Interval(low=best_case - half_width, high=self.mean + half_width)


def held_out(contenders: Mapping[str, ReplicateLosses], first_has_chosen: bool) -> HeldOut:
    """Return the held-out losses of a choice among configurations, which are given by their groups, the winner first.

    The winner must have two or more replicates.

    `first_has_chosen` says that a sampler, a scheduler or the choice of finalists went by the first replicate alone.
    Otherwise that one is held out too, and is scored on the configuration that all the later ones choose.
    """
    winner_group = next(iter(contenders))
    positions = sorted(contenders[winner_group])
    chosen: dict[int, str] = {}
    totals = dict.fromkeys(contenders, 0.0)
    counts = dict.fromkeys(contenders, 0)
    for position in positions:
        entrants = [group for group, losses in contenders.items() if position in losses]
        # Equal means are ordered by the group's name. The final order would let this replicate decide.
        standings = [(totals[group] / counts[group], group) for group in entrants if counts[group]]
        if standings:
            chosen[position] = min(standings)[1]
        for group in entrants:
            totals[group] += contenders[group][position]
            counts[group] += 1

    first = positions[0]
    if not first_has_chosen:
        standings = [
            ((totals[group] - losses[first]) / (counts[group] - 1), group)
            for group, losses in contenders.items()
            if first in losses and counts[group] > 1
        ]
        chosen[first] = min(standings)[1]
    return HeldOut(
        losses={position: contenders[group][position] for position, group in sorted(chosen.items())},
        contenders=list(contenders.values()),
        is_all_of_winner=set(chosen.values()) <= {winner_group},
    )
