"""Runs the built-in samplers that come from Optuna. Optuna is imported on use, since a plan does not need it."""

import itertools
import math
import pickle
import random
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import canonical_json
from orchestrator.search.samplers.interface import SUGGESTIONS_PER_POINT, Accept, Sampler, Suggestion
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.methods import SAMPLERS
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point, at_random

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.samplers import BaseSampler

INFEASIBLE_LOSS = 1e100
MAX_STUDY_POINTS = 160  # this bounds the cost of a suggestion


def new_study(sampler: "BaseSampler", objective_count: int) -> "Study":
    """Return an empty study in memory that minimizes so many losses, and silence Optuna's log."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=sampler, directions=["minimize"] * objective_count)


def tell_study(trial: "Trial", outcome: Losses | None) -> None:
    """Finish an Optuna trial with its losses, or as failed if there are none."""
    from optuna.trial import TrialState

    with warnings.catch_warnings(action="ignore"):
        trial.study.tell(trial, outcome, TrialState.COMPLETE if outcome else TrialState.FAIL)


class StudySampler(Sampler["Trial"]):
    """One of Optuna's samplers. It sees each numeric axis as a position from 0 to 1, whatever its steps and bounds.

    The study holds only what the points and their outcomes give, and each draw has a seed of its own. So a sweep
    that was interrupted is offered the same points as one that was not.
    """

    def __init__(self, cell: Cell, settings: Settings) -> None:
        super().__init__(cell, settings)
        self._kind = SAMPLERS[str(self.search.sampler)]
        self._scheduler_pauses = settings.scheduler.kind.pauses
        self._study: Study | None = None  # None when it must be built again before the next suggestion
        self._thinned_at_build = 0  # how many of the oldest points the study has only a sample of
        self._scored_points = 0

    def add(self, point: Point, given: bool = False) -> None:
        name = canonical_json(point)
        if name in self.points:
            return
        super().add(point)
        if self._study and self._kind.learns:
            self._enter_point(self._study, name, position=len(self.points) - 1)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        """Record how a point has ended, in place of any earlier outcome.

        The study is dropped, and built again for the next suggestion, if updating it would leave it different from
        the study that a restarted sweep builds from the same points and outcomes.
        """
        name = canonical_json(point)
        if self.outcomes.get(name) is not None:
            self._scored_points -= 1
        if outcome is not None:
            self._scored_points += 1
        # A rebuilt study is told each point's outcome before the next point is entered. Under a scheduler that pauses
        # trials, an outcome for any point but the newest breaks that order.
        is_out_of_order = self._scheduler_pauses and name != next(reversed(self.points))
        # Optuna finishes a trial only once, so a second outcome for a point cannot be told to the same study.
        has_open_optuna_trial = name in self._open_handles
        if self._kind.learns and (is_out_of_order or not has_open_optuna_trial):
            self._study = None
            self._open_handles = {}
        super().tell(point, outcome)

    def loss_for_violation(self, violation: float) -> float:
        """Return a loss above any real one. For a sampler that goes by ranks it grows with the violation."""
        return INFEASIBLE_LOSS * (1 + math.log1p(violation)) if self._kind.goes_by_ranks else math.inf

    def _close(self, handle: "Trial", outcome: Losses | None) -> None:
        tell_study(handle, outcome)

    def _suggestions(self, accept: Accept) -> Iterator[Suggestion["Trial"]]:
        for attempt in range(SUGGESTIONS_PER_POINT):
            yield Suggestion(handle=None, point=self._suggest(self._seed(len(self.points), attempt)))

    def _suggest(self, seed: int) -> Point:
        """Draw one point under this seed, without leaving a trace that would change later draws."""
        is_starting_up = self._scored_points < self._kind.startup
        draws_at_random = is_starting_up or not self._kind.learns
        pick_by_weight = at_random(random.Random(seed))

        def pick(name: str, axis: Searched) -> object:
            if draws_at_random and isinstance(axis, Choice) and axis.weights:
                return pick_by_weight(name, axis)
            return self._suggest_value(trial, name, axis)

        with warnings.catch_warnings(action="ignore"):
            study = self._current_study()
            if not self._kind.stateless:  # its draw would leave state in the study, so it draws from a copy
                study = _copy_without_sampler(study)
            study.sampler = self._new_optuna_sampler(seed, random_only=is_starting_up)
            trial = study.ask()
            point = self.cell.draw(pick)
        tell_study(trial, None)  # `add` enters the point as it is run, after rounding
        return point

    def _suggest_value(self, trial: "Trial", name: str, axis: Searched) -> object:
        """Ask the Optuna trial for the value of one axis. That of a choice is the index of its option."""
        if not isinstance(axis, Choice):
            return axis.value(trial.suggest_float(name, 0, 1))
        if self._kind.categories:
            return trial.suggest_categorical(name, range(len(axis.options)))
        return trial.suggest_int(name, 0, len(axis.options) - 1)

    def _new_optuna_sampler(self, seed: int, random_only: bool) -> "BaseSampler":
        """Return a new sampler of the spec's kind, or a random sampler."""
        from optuna import samplers

        kind = SAMPLERS["random"] if random_only else self._kind
        assert kind.make is not None
        return kind.make(samplers, seed, self.search.nominal_trials, len(self.cell.dimensions()))

    def _current_study(self) -> "Study":
        """Return the study, after building it again if it has been dropped or has grown too large."""
        thinned_count = self._points_to_thin()
        if self._study is None or thinned_count != self._thinned_at_build:
            self._study = self._build_study(thinned_count)
            self._thinned_at_build = thinned_count
        return self._study

    def _points_to_thin(self) -> int:
        """Return how many of the oldest points are thinned out, so that the study holds only a sample of them.

        The number grows in jumps, since the study must be built again each time that it changes.
        """
        if len(self.points) < MAX_STUDY_POINTS:
            return 0
        jump = MAX_STUDY_POINTS // 2
        return len(self.points) // jump * jump

    def _build_study(self, thinned_count: int) -> "Study":
        """Return a new study with all the points, apart from most of the oldest `thinned_count`."""
        study = new_study(self._new_optuna_sampler(0, random_only=True), len(self.objectives))
        self._open_handles = {}
        if self._kind.learns:
            left_out = self._points_left_out(thinned_count)
            for position, name in enumerate(self.points):
                if name not in left_out:
                    self._enter_point(study, name, position)
        return study

    def _points_left_out(self, thinned_count: int) -> set[str]:
        """Return the names of the points that a new study leaves out.

        These are the ended ones among the oldest `thinned_count`, except the best, the latest and a random sample.
        Of the others among them only the latest stay, since under PBT no point ends before all have been drawn.
        """
        oldest = list(itertools.islice(self.points, thinned_count))
        ended = [name for name in oldest if name in self.outcomes]
        latest_unended = [name for name in oldest if name not in self.outcomes][-MAX_STUDY_POINTS:]
        sample_size = MAX_STUDY_POINTS // 8
        best = sorted(ended, key=lambda name: self.outcomes[name] or (math.inf,))[:sample_size]
        sampled = random.Random(self._seed("sample", len(ended))).sample(ended, min(sample_size, len(ended)))
        latest = ended[-MAX_STUDY_POINTS // 4 :]
        return set(oldest) - {*best, *sampled, *latest, *latest_unended}

    def _enter_point(self, study: "Study", name: str, position: int) -> None:
        """Add a known point to the study, as if the study had drawn it at this position in the order of points."""
        point = self.points[name]
        axes = self.cell.dimensions()
        optuna_params = {}
        for key, value in point.items():
            axis = axes[key]
            optuna_params[key] = value if isinstance(axis, Choice) else axis.position(value)
        with warnings.catch_warnings(action="ignore"):
            # A stateless sampler leaves nothing in the study, so a random one can stand in for it at less cost.
            study.sampler = self._new_optuna_sampler(self._seed(position, 0), random_only=self._kind.stateless)
            study.enqueue_trial(optuna_params)
            trial = study.ask()
            _ = trial.relative_params  # reading this moves the sampler's own state on, as the draw did
            for key in point:
                self._suggest_value(trial, key, axes[key])
        self.adopt(name, trial)


def _copy_without_sampler(study: "Study") -> "Study":
    """Return a deep copy of a study. Both are left without a sampler, since not every sampler can be copied."""
    study.sampler = None  # type: ignore[assignment]
    return pickle.loads(pickle.dumps(study))
