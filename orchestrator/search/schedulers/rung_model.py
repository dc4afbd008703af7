"""Predicts where each trial under `auto` would end, by carrying its rank from one rung to the next.

Ranks are on the scale of a standard normal, and lower is better. At each rung, the trials that have reached it show how
much of the rank at the rung before carries over, and which params make a trial rise or fall. So the model learns that a
long warmup or a high rate looks bad early and good at the end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy

from orchestrator.search.candidate import Candidate
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.warm_start.surrogate import EncodedPoint, Surrogate

CARRY_OVER = gp.Normal(mean=0.9, deviation=0.3)  # the prior for the share of a rank that holds at the next rung
RANK_CHANGE = 0.45  # the deviation of the rest. The params explain half of its variance, and luck the other half
SOURCE_PRIOR = gp.Normal(mean=0.2, deviation=0.5)  # for the weight of an earlier search's prediction in that rest
FIRST_RANK_TO_BEAT = -1.0  # counts as the best final rank until a trial has ended
MAX_TRIALS_AT_RUNG = 64


class _Ranks(NamedTuple):
    """The predicted ranks of some trials and points at one rung. The variance is zero where the rank is known."""

    mean: Array
    variance: Array


class RungModel:
    """A chain of Gaussian processes, with one for each rung and one for the end of a run."""

    def __init__(
        self,
        board: Leaderboard,
        points: Mapping[Candidate, EncodedPoint],
        surrogate: Surrogate,
        first_model: gp.GaussianProcess,
        first_ranks: Array,
    ) -> None:
        """`first_model` predicts the rank at the first rung, and `first_ranks` has that of each scored trial."""
        self._board = board
        self._points = points
        self._surrogate = surrogate
        self._first_model = first_model
        self._first_ranks = first_ranks

    def gains(self, new_points: Sequence[EncodedPoint] = ()) -> Array:
        """Return the expected improvement in the final rank from each contender, and then from each new point."""
        board = self._board
        scored_count = len(board.scored)
        inputs = self._surrogate.inputs([*(self._points[trial] for trial in board.scored), *new_points])
        mean, variance = self._first_model.predict(inputs)
        mean[:scored_count] = self._first_ranks
        variance[:scored_count] = 0
        ranks = _Ranks(mean=mean, variance=variance)

        known: Sequence[int] = range(scored_count)
        for rung in [*board.rungs[1:], math.inf] if board.rungs else []:
            losses = board.known_losses(rung)
            known = sorted(losses, key=lambda index: losses[index])[:MAX_TRIALS_AT_RUNG]
            ranks = self._at_next_rung(ranks, inputs, known, [losses[index] for index in known])

        rank_to_beat = ranks.mean[known].min() if known else FIRST_RANK_TO_BEAT
        gains = gp.expected_improvement(rank_to_beat - ranks.mean, ranks.variance)
        place = {trial: index for index, trial in enumerate(board.scored)}
        return numpy.append(gains[[place[trial] for trial in board.contenders]], gains[scored_count:])

    def _at_next_rung(self, ranks: _Ranks, inputs: gp.Inputs, known: Sequence[int], losses: Sequence[float]) -> _Ranks:
        """Return the ranks at the next rung, given the losses there of the trials with the indices `known`."""
        carried = CARRY_OVER.mean * ranks.mean
        if not known:
            return _Ranks(mean=carried, variance=CARRY_OVER.mean**2 * ranks.variance + RANK_CHANGE**2)

        # It is mostly leaders that come this far, so their order is spread around where they stood before.
        spread = math.sqrt(carried[known].var() + RANK_CHANGE**2)
        observed = carried[known].mean() + spread * gp.normal_scores(losses)

        unit = RANK_CHANGE / math.sqrt(2)  # in which both the kernel and the noise have a variance of one
        earlier_rank = (ranks.mean - ranks.mean[known].mean()) / unit
        asked = gp.Inputs(rows=inputs.rows, features=numpy.column_stack([inputs.features, earlier_rank]))
        source_count = inputs.features.shape[1] - 1
        prior = [gp.Normal(0, math.sqrt(2)), *[SOURCE_PRIOR] * source_count, gp.Normal(0, CARRY_OVER.deviation)]
        model = gp.GaussianProcess(
            data=gp.Inputs(rows=asked.rows[known], features=asked.features[known]),
            targets=(observed - carried[known]) / unit,
            hyperparameters=numpy.append(self._first_model.hyperparameters[:-1], 0.0),
            prior=prior,
        )
        change, change_variance = model.predict(asked)
        carry_over = max(CARRY_OVER.mean + model.weights[-1], 0)
        mean = carried + unit * change
        variance = carry_over**2 * ranks.variance + unit**2 * change_variance
        mean[known] = observed
        variance[known] = 0
        return _Ranks(mean=mean, variance=variance)
