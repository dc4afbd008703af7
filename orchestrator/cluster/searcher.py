"""A Ray Tune Searcher as a cell's sampler. The planner asks it, so its points get ids, seeds and schedulers."""

import contextlib
import inspect
import logging
import math
import uuid
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import flatten
from orchestrator.search.samplers.base import NoPointYet
from orchestrator.search.samplers.custom import CustomSampler, options, to_coordinate, to_value
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.space import Point

log = logging.getLogger(__name__)


def _domain(axis: Searched) -> Any:
    """Without steps, which Tune counts from zero. A value is moved to its nearest step afterwards."""
    if isinstance(axis, Choice):
        return tune.choice(options(axis))
    if not isinstance(axis, Interval):
        return tune.uniform(0, 1)
    if "int" in axis.form:
        return (tune.lograndint if axis.log else tune.randint)(axis.low, axis.high + 1)
    return (tune.loguniform if axis.log else tune.uniform)(axis.low, axis.high)


def _name(key: str) -> str:
    return key.replace("/", ":")  # to Tune a slash means nesting


class TuneSearcher(CustomSampler):
    def begin(self, points: dict[str, Point]) -> None:
        if not issubclass(self.kind, Searcher):
            raise TypeError("it is neither an Optuna sampler nor a subclass of ray.tune.search.Searcher")
        metrics, modes = [x.metric for x in self.objectives], ["min" if x.minimize else "max" for x in self.objectives]
        goal = {"metric": metrics, "mode": modes} if metrics[1:] else {"metric": metrics[0], "mode": modes[0]}
        if own := sorted(self.given & {"space", *goal}):
            raise TypeError(f"its {own[0]} comes from the spec's `space` and `objective`. Remove it from args")
        self._worst: Losses | None = None  # of what this instance has been told
        # Few searchers can be told of a result that they did not ask for. Most can be made to ask for it first.
        known = {name: self._config(point) for name, point in points.items()}
        asks = "points_to_evaluate" in inspect.signature(self.kind).parameters
        first = [*known.values(), *getattr(self.search.sampler, "args", {}).get("points_to_evaluate", [])]
        self.given -= {"points_to_evaluate"}
        try:
            self._searcher = self.build(**goal, **({"points_to_evaluate": first} if first else {}))
        except AssertionError as error:  # how Tune's searchers refuse a list of modes
            raise TypeError(f"it may not take several objectives: {error}" if metrics[1:] else error) from None
        space = {_name(key): _domain(axis) for key, axis in self.axes.items()}
        self._searcher.set_search_properties(goal["metric"], goal["mode"], space)
        for name, config in known.items():
            if asks:
                self._searcher.suggest(trial_id := uuid.uuid4().hex[:8])
                self.adopt(name, (trial_id, config))
            elif (outcome := self.outcomes.get(name)) and math.isfinite(outcome[0]):
                self._add_result(config, self.objectives[0].sign * outcome[0])

    def _add_result(self, config: dict[str, Any], score: float) -> None:
        with contextlib.suppress(NotImplementedError):
            return self._searcher.add_evaluated_point(config, score)
        if not getattr(self, "_warned", False):
            log.warning(f"{self.kind.__name__} cannot be told of earlier trials, so it starts without their results.")
        self._warned = True
        return None

    def _config(self, point: Point) -> dict[str, Any]:
        """An axis of a variant that was not chosen needs a value too."""
        unused = {key: 0 if isinstance(axis, Choice) else axis.value(0.5) for key, axis in self.axes.items()}
        return {_name(key): to_value(self.axes[key], x) for key, x in (unused | point).items()}

    def suggest(self) -> tuple[Any, Point] | None:
        config = self._searcher.suggest(trial_id := uuid.uuid4().hex[:8])
        if config is None:
            raise NoPointYet
        if config == Searcher.FINISHED:
            self.exhausted = True
            return None
        values = flatten(config)
        if missing := [key for key in self.cell.searched if _name(key) not in values]:
            raise ValueError(f"it gave {', '.join(values) or 'nothing'}, and no {missing[0]}")
        return (trial_id, config), self.cell.draw(lambda key, axis: to_coordinate(key, axis, values[_name(key)]))

    def complete(self, handle: Any, outcome: Losses | None) -> None:
        trial_id, config = handle
        if outcome and not math.isfinite(outcome[0]):  # few searchers take infinity
            outcome = self._worst
        if not outcome:
            return self._searcher.on_trial_complete(trial_id, error=True)
        self._worst = max(self._worst or outcome, outcome)
        result = {x.metric: x.sign * loss for x, loss in zip(self.objectives, outcome, strict=True)}
        result = {"config": config, "training_iteration": 1, "done": True, **result}
        self._searcher.on_trial_result(trial_id, result)
        return self._searcher.on_trial_complete(trial_id, result)
