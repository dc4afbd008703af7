"""Chooses which trial `auto` takes to its next rung, or which new point it starts.

A "stage" is the training from one rung to the next. The first stage starts from nothing, and the last ends the run.
"""

from typing import NamedTuple

import numpy

from orchestrator.search.candidate import Candidate
from orchestrator.search.models.proposals import propose_points
from orchestrator.search.schedulers.auto_models import AutoModels
from orchestrator.search.schedulers.situation import Situation
from orchestrator.search.warm_start.surrogate import best_first
from orchestrator.spec.space import Point

HEAD_START = 0.5  # whole runs that go to new trials before the stages take turns, unless a source is trusted
MAX_FIRST_STAGE_SHARE = 0.12  # of the compute, beyond that head start
LAST_STAGE_SHARE = 1.5  # the compute of the last stage, as a multiple of any other stage's
MIN_GAIN = 0.001  # a paused trial with less expected improvement in its rank is not promoted
RANDOM_SHARE = 0.1  # of the new trials are drawn at random
RANDOM_POINTS_OFFERED = 20  # the first that is valid is taken
TRUST_STUCK_LEADER_SHARE = 1 / 3  # of the new trials are chosen as if a stuck leader had merely converged


class _Option(NamedTuple):
    """The best that a stage can do."""

    trial: Candidate | None  # None for a new trial
    gain: float


class Screening:
    """One decision of screening. Each option counts by its expected improvement at the end, for its price."""

    def __init__(self, situation: Situation, models: AutoModels) -> None:
        self._situation = situation
        self._models = models
        self._board = situation.board
        self._gains = models.rung_model(self._board).gains(situation.new_points)
        self._gains_for_price = self._gains / situation.prices

    def trial_to_promote(self, may_start_another: bool) -> Candidate | None:
        """Return the best paused trial of the stage that has had the least compute, or None if a new one is due.

        A stage is passed over if an earlier one has a more promising option, which is also cheaper to find out about.
        """
        options = self._best_options(may_start_another)
        for stage in self._stages_in_turn():
            earlier_gains = [option.gain for earlier, option in options.items() if earlier < stage]
            if stage in options and options[stage].gain >= max(earlier_gains, default=0):
                return options[stage].trial
        return None

    def _best_options(self, may_start_another: bool) -> dict[int, _Option]:
        """Return the best option of each stage that has any, by the stage's index."""
        contenders = self._board.contenders
        options: dict[int, _Option] = {}
        if may_start_another:
            options[0] = _Option(trial=None, gain=self._gains_for_price[len(contenders) :].max(initial=0))
        for index, trial in enumerate(contenders):
            if not self._situation.is_payable[index] or self._gains[index] < MIN_GAIN:
                continue
            stage = self._board.next_rung(trial)
            if stage not in options or self._gains_for_price[index] > options[stage].gain:
                options[stage] = _Option(trial=trial, gain=self._gains_for_price[index])
        return options

    def _stages_in_turn(self) -> list[int]:
        """Return the stages in the order of the compute that each would have had after one more trial."""
        board = self._board
        stage_lengths = numpy.diff([0, *board.rungs, board.end]) / board.end
        claims = self._situation.used.by_stage + stage_lengths
        claims[0] -= HEAD_START * (1 - self._models.trust_in_sources(board))
        claims[-1] /= LAST_STAGE_SHARE
        return [int(stage) for stage in numpy.argsort(claims, kind="stable")]

    @property
    def has_started_too_many(self) -> bool:
        """Whether new trials have had more than their share of the compute, since so few deserved to be promoted."""
        used = self._situation.used
        return used.by_stage[0] - HEAD_START > MAX_FIRST_STAGE_SHARE * used.total

    def points_to_start(self) -> list[Point]:
        """Return points for a new trial, with the most promising first. Now and then they are chosen in another way."""
        situation = self._situation
        board = self._board
        cell = situation.open_cell
        if not cell or not cell.searched:
            return []
        if board.rungs and situation.generator.random() < RANDOM_SHARE:
            return propose_points(cell, [], situation.generator, RANDOM_POINTS_OFFERED)
        gains = self._gains_for_price
        if board.is_leader_stuck and situation.generator.random() < TRUST_STUCK_LEADER_SHARE:
            model = self._models.rung_model(board, trust_stuck_leader=True)
            gains = model.gains(situation.new_points) / situation.prices
        return best_first(situation.new_points, gains[len(board.contenders) :])
