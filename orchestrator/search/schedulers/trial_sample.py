"""Chooses the trials that `auto` looks at, so that a decision takes no longer in a large search than in a small one.

A trial is "open" while it is queued, runs or is paused, and "closed" otherwise. Every open trial is looked at. Of many
closed ones, the best are, and an even sample of the others, in which each trial stands for several.
"""

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

from orchestrator.core.trial_record import ENDED
from orchestrator.search.candidate import Candidate, Phase

MAX_UNSAMPLED = 200  # up to so many closed trials, all are looked at
BEST_KEPT = 96
MAX_REPRESENTATIVES = 64


class Sample(NamedTuple):
    """Some of a scope's trials, in the order in which they joined."""

    trials: list[Candidate]
    weights: dict[Candidate, int]  # for how many trials one stands, where that is more than itself


class _Place(NamedTuple):
    """A closed trial's place in a list that is sorted from the best down."""

    loss: float
    order: int
    trial: Candidate


class _Closed(NamedTuple):
    """Where a closed trial is listed."""

    place: _Place
    stable_phase: Phase | None  # under a wsd schedule, the phase before its cooldown
    stable_place: _Place | None  # its place among the trials of that phase


class TrialSampler:
    """Keeps the closed trials sorted. A sample depends only on how the trials stand."""

    def __init__(self) -> None:
        self._order: dict[Candidate, int] = {}
        self._open: dict[Candidate, None] = {}  # a set that keeps its order. Some may have closed since
        self._closed: dict[Candidate, _Closed] = {}
        self._by_loss: list[_Place] = []
        self._by_stable_loss: dict[Phase, list[_Place]] = defaultdict(list)

    def note_change(self, trial: Candidate) -> None:
        """Note that a trial has joined or changed."""
        self._order.setdefault(trial, len(self._order))
        self._open[trial] = None
        closed = self._closed.pop(trial, None)
        if not closed:
            return
        del self._by_loss[bisect.bisect_left(self._by_loss, closed.place)]
        if closed.stable_phase and closed.stable_place:
            places = self._by_stable_loss[closed.stable_phase]
            del places[bisect.bisect_left(places, closed.stable_place)]

    def open_trials(self) -> list[Candidate]:
        """Return the open trials, in the order in which they joined."""
        for trial in list(self._open):
            # A trial that has been reopened stays closed until it reports, since a rerun may queue thousands.
            if trial.record.state in (*ENDED, "failed") or not (trial.active or trial.waiting):
                self._close(trial)
        return sorted(self._open, key=lambda trial: self._order[trial])

    def _close(self, trial: Candidate) -> None:
        del self._open[trial]
        order = self._order[trial]
        has_loss = bool(trial.running_losses) and trial.record.state not in ("diverged", "failed")
        place = _Place(loss=trial.running_losses[-1] if has_loss else math.inf, order=order, trial=trial)
        bisect.insort(self._by_loss, place)
        closed = _Closed(place=place, stable_phase=None, stable_place=None)
        stable = trial.loss_before_cooldown() if has_loss else None
        if stable:
            stable_place = _Place(loss=stable.loss, order=order, trial=trial)
            bisect.insort(self._by_stable_loss[stable.phase], stable_place)
            closed = _Closed(place=place, stable_phase=stable.phase, stable_place=stable_place)
        self._closed[trial] = closed

    def sample(self) -> Sample:
        """Return the trials to look at."""
        open_trials = self.open_trials()
        if len(self._closed) <= MAX_UNSAMPLED:
            return Sample(trials=list(self._order), weights={})
        stride = math.ceil((len(self._by_loss) - BEST_KEPT) / MAX_REPRESENTATIVES)
        weights = {place.trial: stride for place in self._by_loss[BEST_KEPT + stride // 2 :: stride]}
        chosen = {*open_trials, *weights, *(place.trial for place in self._by_loss[:BEST_KEPT])}
        for trial in open_trials:  # before its cooldown, a trial is measured against the best of its own length
            stable = trial.loss_before_cooldown()
            if stable:
                chosen.update(place.trial for place in self._by_stable_loss[stable.phase][:1])
        return Sample(trials=sorted(chosen, key=lambda trial: self._order[trial]), weights=weights)
