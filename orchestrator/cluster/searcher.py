"""Lets a Ray Tune Searcher be the sampler of a cell, which is one combination of the grid axes.

Our planner asks the searcher for points, and Tune does not. So its trials get ids, seeds and scheduling like any other.
A point holds our coordinate for each searched axis, and a config holds the same values as Tune spells them.
"""

import inspect
import logging
import math
import uuid
from typing import Any, NamedTuple

from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Domain

from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import flatten
from orchestrator.search.samplers.axis_values import options, to_coordinate, to_value
from orchestrator.search.samplers.custom import CustomSampler
from orchestrator.search.samplers.interface import NoPointYet
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.space import Point

log = logging.getLogger(__name__)


class SearcherTrial(NamedTuple):
    """A point as the searcher knows it, which is needed to tell it the result."""

    trial_id: str
    config: dict[str, Any]


class TuneSearcher(CustomSampler[SearcherTrial]):
    """The sampler for a spec that names a subclass of `ray.tune.search.Searcher`."""

    _has_warned = False

    def begin(self, points: dict[str, Point]) -> None:
        """Make a new searcher, and tell it of these points.

        Few searchers accept the result of a point that they have not suggested. So if the class takes
        `points_to_evaluate`, as most do, it gets the known points that way, and is made to suggest each of them here.
        Any other class is told of the finite results through `add_evaluated_point`.
        """
        if not issubclass(self.kind, Searcher):
            raise TypeError("it is neither an Optuna sampler nor a subclass of ray.tune.search.Searcher")
        self._worst_outcome: Losses | None = None  # among those that this searcher has been told
        known_configs = {name: self._to_config(point) for name, point in points.items()}
        self._searcher = self._build_searcher(list(known_configs.values()))
        asks_for_known_points = "points_to_evaluate" in inspect.signature(self.kind).parameters
        for name, config in known_configs.items():
            outcome = self.outcomes.get(name)
            if asks_for_known_points:
                trial_id = _new_trial_id()
                self._searcher.suggest(trial_id)
                self.adopt(name, SearcherTrial(trial_id=trial_id, config=config))
            elif outcome and math.isfinite(outcome[0]):
                self._add_evaluated_point(config, self.objectives[0].to_score(outcome[0]))

    def suggest(self) -> tuple[SearcherTrial, Point] | None:
        """Return the searcher's next point, or None if it has finished. Raise NoPointYet if it waits for results."""
        trial_id = _new_trial_id()
        config = self._searcher.suggest(trial_id)
        if config is None:
            raise NoPointYet
        if config == Searcher.FINISHED:
            self.exhausted = True
            return None
        values = flatten(config)
        missing = [key for key in self.cell.searched if _tune_key(key) not in values]
        if missing:
            raise ValueError(f"it gave {', '.join(values) or 'nothing'}, and no {missing[0]}")
        point = self.cell.draw(lambda key, axis: to_coordinate(key, axis, values[_tune_key(key)]))
        return SearcherTrial(trial_id=trial_id, config=config), point

    def complete(self, handle: SearcherTrial, outcome: Losses | None) -> None:
        """Tell the searcher the losses of one of its trials, or that the trial has failed if `outcome` is None.

        If the first loss is not finite, the worst outcome so far is told instead, or a failure if there is none yet.
        """
        trial_id, config = handle
        if outcome and not math.isfinite(outcome[0]):  # few searchers take infinity
            outcome = self._worst_outcome
        if not outcome:
            self._searcher.on_trial_complete(trial_id, error=True)
            return
        self._worst_outcome = max(self._worst_outcome or outcome, outcome)
        result: dict[str, object] = {"config": config, "training_iteration": 1, "done": True}
        for objective, loss in zip(self.objectives, outcome, strict=True):
            result[objective.metric] = objective.to_score(loss)
        self._searcher.on_trial_result(trial_id, result)
        self._searcher.on_trial_complete(trial_id, result)

    def _build_searcher(self, known_configs: list[dict[str, Any]]) -> Searcher:
        """Return a searcher with the spec's objective and space, which suggests the known configs first if it can."""
        refused_args = sorted(self.given & {"space", "metric", "mode"})
        if refused_args:
            raise TypeError(f"its {refused_args[0]} comes from the spec's `space` and `objective`. Remove it from args")
        metrics = [objective.metric for objective in self.objectives]
        modes = ["min" if objective.minimize else "max" for objective in self.objectives]
        has_several_objectives = len(metrics) > 1
        defaults: dict[str, object] = {
            "metric": metrics if has_several_objectives else metrics[0],
            "mode": modes if has_several_objectives else modes[0],
        }

        points_from_spec = getattr(self.search.sampler, "args", {}).get("points_to_evaluate", [])
        first_points = [*known_configs, *points_from_spec]
        # `build` skips a default whose name is in `given`, the spec's args. The joined list must replace the spec's.
        self.given -= {"points_to_evaluate"}
        if first_points:
            defaults["points_to_evaluate"] = first_points

        try:
            searcher = self.build(**defaults)
        except AssertionError as error:  # this is how Tune's searchers refuse a list of modes
            reason = f"it may not take several objectives: {error}" if has_several_objectives else str(error)
            raise TypeError(reason) from None
        space = {_tune_key(key): _domain(axis) for key, axis in self.axes.items()}
        searcher.set_search_properties(defaults["metric"], defaults["mode"], space)
        return searcher

    def _add_evaluated_point(self, config: dict[str, Any], score: float) -> None:
        """Tell the searcher of an earlier result, or warn once that it cannot be told."""
        try:
            self._searcher.add_evaluated_point(config, score)
        except NotImplementedError:
            if not self._has_warned:
                self._has_warned = True
                name = self.kind.__name__
                log.warning(f"{name} cannot be told of earlier trials, so it starts without their results.")

    def _to_config(self, point: Point) -> dict[str, Any]:
        """Return a point as a Tune config.

        A point lacks the axes of the variants that it has not chosen, but Tune needs a value for every axis. Those
        axes get their first option, or their middle value.
        """
        placeholders = {key: 0 if isinstance(axis, Choice) else axis.value(0.5) for key, axis in self.axes.items()}
        coordinates = placeholders | point
        return {_tune_key(key): to_value(self.axes[key], coordinate) for key, coordinate in coordinates.items()}


def _domain(axis: Searched) -> Domain:
    """Return the Tune domain from which the searcher draws an axis's values.

    An interval's step is left out, because Tune would round to multiples of the step, whereas an axis counts its steps
    from its lower bound. `to_coordinate` rounds the drawn value instead.
    """
    if isinstance(axis, Choice):
        return tune.choice(options(axis))
    if not isinstance(axis, Interval):  # a Normal, for which the searcher chooses a quantile
        return tune.uniform(0, 1)
    if "int" in axis.form:
        integers = tune.lograndint if axis.log else tune.randint
        return integers(axis.low, axis.high + 1)  # Tune excludes the upper bound
    floats = tune.loguniform if axis.log else tune.uniform
    return floats(axis.low, axis.high)


def _tune_key(key: str) -> str:
    return key.replace("/", ":")  # to Tune a slash means nesting


def _new_trial_id() -> str:
    return uuid.uuid4().hex[:8]
