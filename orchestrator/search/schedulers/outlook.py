"""How well a trial under `auto` would end, going by those that have settled."""

import math
from collections.abc import Mapping, Sequence

import numpy

from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.schedulers.field import Field
from orchestrator.search.warm_start.surrogate import Place, Surrogate

EARLY_RANK = 0.7, 0.7  # the mean and deviation of its weight, before any trial has settled


class Outlook:
    """`early` is a model of the ranks at the last rung. It stands in for the rank of a point that has not run."""

    def __init__(
        self, field: Field, places: Mapping[Candidate, Place], surrogate: Surrogate, early: gp.GaussianProcess
    ) -> None:
        self._field, self._places, self._surrogate, self._early = field, places, surrogate, early
        self._ranks = dict(zip(field.known, gp.normal_scores(field.early_losses()), strict=True))
        # A source that early results do not bear out may still be right about the end.
        earned = zip(surrogate.prior[1:], early.weights[1:], strict=True)
        self._prior = [*gp.LEVEL, *(((mean + max(x, 0)) / 2, spread) for (mean, spread), x in earned), EARLY_RANK]
        final = dict(zip(field.known, field.losses(), strict=True))
        settled = sorted(field.settled, key=final.__getitem__)[: gp.MODELLED]
        self._model: gp.GaussianProcess | None = None
        self._centre = numpy.zeros(len(self._prior))
        if sound := [trial for trial in settled if final[trial] < math.inf]:
            self._centre[1:] = self._inputs(sound).features.mean(0)[1:]  # it is mostly leaders that have settled
            scores = gp.normal_scores([final[trial] for trial in settled])
            self._model = gp.GaussianProcess(self._inputs(settled), scores, early.settings, self._prior)

    def _inputs(self, trials: Sequence[Candidate], new: Sequence[Place] = ()) -> gp.Inputs:
        inputs = self._surrogate.inputs([*(self._places[trial] for trial in trials), *new])
        ranks = self._early.mean(inputs)
        ranks[: len(trials)] = [self._ranks.get(trial, guess) for trial, guess in zip(trials, ranks, strict=False)]
        return gp.Inputs(inputs.rows, numpy.column_stack([inputs.features, ranks]) - self._centre)

    @property
    def agreement(self) -> float:
        """From 0 to 1: how far early ranks have held."""
        return float(min(max(self._model.weights[-1] if self._model else EARLY_RANK[0], 0), 1))

    def gains(self, new: Sequence[Place] = (), running: Sequence[Candidate] = ()) -> Array:
        """The expected improvement from each of the field's open trials, and then from each new place."""
        asked = self._inputs(self._field.open, new)
        if self._model:
            self._model.expect(self._inputs(running[-gp.MODELLED :]))
            return self._model.expected_improvement(asked)
        gains = numpy.exp(-asked.features @ [mean for mean, _ in self._prior])
        gains[len(self._field.open) or len(gains) :] = 0  # until one has settled, a seen start counts for more
        return gains
