"""Fits the models with which `auto` chooses points, and keeps their hyperparameters across restarts.

A "source" is an earlier sweep or another cell that the search learns from. A "stuck" trial is one whose loss has not
moved from a level at which others stay too.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from scipy.spatial import distance

from orchestrator.search.candidate import Candidate
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array
from orchestrator.search.schedulers.final_score_model import FinalScoreModel
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.schedulers.rung_model import RungModel
from orchestrator.search.warm_start.surrogate import EncodedPoint, Surrogate
from orchestrator.spec.space import Cell, Point

REFIT_GROWTH = 1.2  # the hyperparameters are fitted again once the number of results has grown by this factor
MIN_SPACING = 0.1  # a new point lies at least this share of an axis, divided by the trials so far, from any tried one


class AutoModels:
    """The models of one scope's results. Any method that fits one may store new hyperparameters in a note.

    Attributes:
        points: The encoded point of each trial, in the order in which the trials joined.
    """

    def __init__(self, surrogate: Surrogate, save_note: Callable[[dict[str, Any]], None]) -> None:
        self.surrogate = surrogate
        self.points: dict[Candidate, EncodedPoint] = {}
        self._save_note = save_note
        self._hyperparameters: Array | None = None
        self._results_at_fit = 0

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        """Encode a trial's point, and restore the hyperparameters that its notes hold, if they fit the space."""
        self.points[trial] = self.surrogate.encode(trial.spec.cell, [trial.spec.point])[0]
        for note in notes:
            if "model" in note and len(note["model"]) == self.surrogate.encoder.width + 1:
                self._hyperparameters = numpy.array(note["model"])
                self._results_at_fit = note["fitted"]

    def _inputs(self, trials: Sequence[Candidate]) -> gp.Inputs:
        return self.surrogate.inputs([self.points[trial] for trial in trials])

    def _fit(self, board: Leaderboard, losses: Sequence[float]) -> gp.GaussianProcess:
        """Return a model of the ranks of these losses, of which there is one for each of the board's scored trials.

        The hyperparameters are only fitted again when the results have grown by REFIT_GROWTH, and then saved in a note.
        """
        scores = gp.normal_scores(losses, board.weights)
        kept = gp.subsample(scores, board.weights)
        result_count = sum(board.weights)
        data = self._inputs([board.scored[index] for index in kept])
        prior = self.surrogate.prior
        if self._hyperparameters is None or result_count > REFIT_GROWTH * self._results_at_fit:
            self._hyperparameters = gp.fit_hyperparameters(data, scores[kept], prior, self._hyperparameters)
            self._results_at_fit = result_count
            self._save_note({"model": self._hyperparameters.tolist(), "fitted": self._results_at_fit})
        return gp.GaussianProcess(data, scores[kept], self._hyperparameters, prior)

    def final_score_model(self, board: Leaderboard) -> FinalScoreModel:
        """Return a model of how well each trial or point would end."""
        return FinalScoreModel(board, self.points, self.surrogate, self._fit(board, board.early_losses()))

    def rung_model(self, board: Leaderboard, trust_stuck_leader: bool = False) -> RungModel:
        """Return a model of how each trial or point would rise through the rungs."""
        first_losses = board.losses(until=board.first_rung, trust_stuck_leader=trust_stuck_leader)
        first_model = self._fit(board, first_losses)
        # Trials that have no result yet are entered with their predictions, so that parallel slots do not pick alike.
        unreported = [trial for trial in board.sample.trials if trial.active and not trial.running_losses]
        first_model.add_pending(self._inputs(unreported[-gp.MAX_MODELLED_TRIALS :]))
        return RungModel(board, self.points, self.surrogate, first_model, gp.normal_scores(first_losses, board.weights))

    def trust_in_sources(self, board: Leaderboard) -> float:
        """Return how far the results so far bear out the warm start, from 0 to 1. It is 0 without one."""
        if not self.surrogate.sources:
            return 0.0
        return self.surrogate.trust(self._fit(board, board.losses()))

    def untried_winners(self, cell: Cell, board: Leaderboard) -> list[Point]:
        """Return the best points of the trusted sources that the cell has not tried."""
        return self.surrogate.untried_winners(cell, self._fit(board, board.losses()), list(self.points.values()))

    def untried_points(self, cell: Cell, board: Leaderboard, generator: random.Random) -> list[EncodedPoint]:
        """Return new points of the cell to choose among."""
        losses = dict(zip(board.scored, board.losses(), strict=True))
        model = self._fit(board, board.losses(until=board.first_rung))
        ranked = sorted(board.sample.trials, key=lambda trial: losses.get(trial, math.inf))
        tried = [self.points[trial] for trial in ranked]
        untried = self.surrogate.untried_points(cell, model, tried, generator)
        if not board.rungs or not untried:
            return untried
        # A near copy of a screened trial would only repeat that one's early curve.
        distances = distance.cdist([new.row for new in untried], [old.row for old in tried]).min(axis=1)
        return list(itertools.compress(untried, distances >= MIN_SPACING / len(tried)))
