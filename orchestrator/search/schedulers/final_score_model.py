"""Predicts how well a trial under `auto` would end, going by the trials that have settled.

A trial has "settled" if it has completed or diverged, or if its curve shows that it cannot win. Its "early rank" is its
rank at a rung early in the run. A "source" is an earlier sweep or another cell that the search learns from.
"""

import math
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.search.candidate import Candidate
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.warm_start.surrogate import EncodedPoint, Surrogate

EARLY_RANK_PRIOR = gp.Normal(mean=0.3, deviation=0.7)  # for the weight of a trial's early rank


class FinalScoreModel:
    """A Gaussian process of the final ranks. Its features are the surrogate's, followed by the trial's early rank."""

    def __init__(
        self,
        board: Leaderboard,
        points: Mapping[Candidate, EncodedPoint],
        surrogate: Surrogate,
        early_model: gp.GaussianProcess,
    ) -> None:
        """`early_model` predicts the early rank, and stands in for it where a point has not run."""
        self._board = board
        self._points = points
        self._surrogate = surrogate
        self._early_model = early_model
        early_ranks = gp.normal_scores(board.early_losses(), board.weights)
        self._early_ranks = dict(zip(board.scored, early_ranks, strict=True))
        self._prior = [gp.INTERCEPT_PRIOR, *self._source_priors(), EARLY_RANK_PRIOR]
        self._feature_centre = numpy.zeros(len(self._prior))
        self._model: gp.GaussianProcess | None = None  # None until a trial has settled with a finite loss

        final_losses = {board.scored[index]: loss for index, loss in board.known_losses(math.inf).items()}
        settled = sorted(final_losses, key=lambda trial: final_losses[trial])[: gp.MAX_MODELLED_TRIALS]
        finite = [trial for trial in settled if final_losses[trial] < math.inf]
        if finite:
            # It is mostly leaders that have settled, so their features are far from zero on average.
            self._feature_centre[1:] = self._inputs(finite).features.mean(0)[1:]
            scores = gp.normal_scores([final_losses[trial] for trial in settled])
            self._model = gp.GaussianProcess(self._inputs(settled), scores, early_model.hyperparameters, self._prior)

    def _source_priors(self) -> list[gp.Normal]:
        """Return a prior for each source's weight, halfway between the initial one and what early results gave it.

        A source that early results do not bear out may still be right about the end.
        """
        initial_priors = self._surrogate.prior[1:]
        early_weights = self._early_model.weights[1:]
        return [
            gp.Normal(mean=(initial.mean + max(early_weight, 0)) / 2, deviation=initial.deviation)
            for initial, early_weight in zip(initial_priors, early_weights, strict=True)
        ]

    def _inputs(self, trials: Sequence[Candidate], new_points: Sequence[EncodedPoint] = ()) -> gp.Inputs:
        """Return the inputs for the trials and then the new points. An early rank that is unknown is predicted."""
        inputs = self._surrogate.inputs([*(self._points[trial] for trial in trials), *new_points])
        early_ranks = self._early_model.mean(inputs)
        for index, trial in enumerate(trials):
            if trial in self._early_ranks:
                early_ranks[index] = self._early_ranks[trial]
        features = numpy.column_stack([inputs.features, early_ranks]) - self._feature_centre
        return gp.Inputs(rows=inputs.rows, features=features)

    @property
    def agreement(self) -> float:
        """How well early ranks have predicted final ones, from 0 to 1."""
        weight = self._model.weights[-1] if self._model else EARLY_RANK_PRIOR.mean
        return float(min(max(weight, 0), 1))

    def gains(self, new_points: Sequence[EncodedPoint] = (), running: Sequence[Candidate] = ()) -> Array:
        """Return the expected improvement from each of the leaderboard's contenders, and then from each new point.

        The contenders are the paused trials that could still win. The `running` trials are added to the model as if
        they had ended as predicted, and they stay in it for later calls.
        """
        contenders = self._board.contenders
        asked = self._inputs(contenders, new_points)
        if self._model:
            self._model.add_pending(self._inputs(running[-gp.MAX_MODELLED_TRIALS :]))
            return self._model.expected_improvement(asked)
        # Until a trial has settled, the prior alone orders them, and any paused contender beats a new point.
        gains = numpy.exp(-asked.features @ [weight.mean for weight in self._prior])
        if contenders:
            gains[len(contenders) :] = 0
        return gains
