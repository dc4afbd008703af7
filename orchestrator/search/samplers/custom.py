"""A sampler that a spec names by its class. It sees the axes by their own keys, ranges and values."""

import contextlib
import inspect
import itertools
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from orchestrator.core.errors import SweepError
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import canonical_json, exact_json, format_value, to_plain
from orchestrator.search.samplers.base import MODEL_TRIES, Accept, NoPointYet, Sampler, new_study
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point

log = logging.getLogger(__name__)
SEEDS = ("seed", "random_state_seed", "random_state")  # what constructors call it
RETRACED = 500  # points. Past that, asking for each again would hold up the start


def options(axis: Choice) -> list[Any]:
    """Both libraries take only scalars, and hold 1, 1.0 and true to be one. Anything else is given as its JSON."""
    values = [to_plain(option.value) for option in axis.options]
    alike = Counter(x for x in values if not isinstance(x, list | dict))
    return [exact_json(x) if isinstance(x, list | dict) or alike[x] > 1 else x for x in values]


def to_value(axis: Searched, coordinate: Any) -> Any:
    """Not every sampler has normal distributions, so such an axis is given as its quantile."""
    if isinstance(axis, Choice):
        return options(axis)[coordinate]
    return coordinate if isinstance(axis, Interval) else axis.position(coordinate)


def to_coordinate(key: str, axis: Searched, value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(axis, Choice):
            return list(map(canonical_json, options(axis))).index(canonical_json(value))
        if not isinstance(axis, Interval):
            return axis.value(value)
        if axis.low - 1e-9 * abs(axis.low) <= value <= axis.high + 1e-9 * abs(axis.high):
            return axis.nearest(value)
    raise ValueError(f"it gave {key} = {format_value(value)}, which is not on that axis ({axis})")


class CustomSampler(Sampler):
    """Built at the first point that it is asked for, and then led through the earlier ones."""

    def __init__(self, cell: Cell, settings: Settings, kind: type, build: Callable[..., Any], redact: Redactor) -> None:
        super().__init__(cell, settings)
        self.kind, self._build, self._redact, self.axes = kind, build, redact, cell.dimensions()
        self.given = set(getattr(self.search.sampler, "args", ()))
        self.exhausted = False
        self._repeats: int | None = None  # how many known points a seeded class may go through again
        self._error: Exception | None = None
        self._starts = 0  # how many points were there before its first suggestion
        self._known: dict[str, Point] = {}  # those that the present instance began with

    def add(self, point: Point, given: bool = False) -> None:
        self._starts += given and self._starts == len(self.points)
        super().add(point)

    def begin(self, points: dict[str, Point]) -> None:
        """Make a new instance, and tell it of these points."""
        raise NotImplementedError

    def suggest(self) -> tuple[Any, Point] | None:
        raise NotImplementedError

    def complete(self, handle: Any, outcome: Losses | None) -> None:
        super()._close(handle, outcome)

    def build(self, **defaults: Any) -> Any:
        """With those defaults that the class takes and the spec does not give."""
        defaults |= dict.fromkeys(SEEDS, self._seed(len(self._known)) % 2**31) if self.given.isdisjoint(SEEDS) else {}
        taken = inspect.signature(self.kind).parameters.keys() - self.given
        return self._build(**{name: value for name, value in defaults.items() if name in taken})

    def adopt(self, name: str, handle: Any) -> None:
        if name in self.outcomes:
            self._close(handle, self.outcomes[name])
        else:
            self._open[name] = handle

    def _restart(self, count: int) -> None:
        self._known, self._open, self.exhausted = dict(itertools.islice(self.points.items(), count)), {}, False
        self.begin(self._known)

    def _retrace(self, accept: Accept) -> bool:
        """Whether a new instance suggests the stored points again. It is then in the state that the old one had."""
        self._restart(self._starts)
        past = set(self._known)
        for name in list(self.points)[self._starts :]:
            for _ in range(10 * MODEL_TRIES + self._starts):
                try:
                    found = self.suggest()
                except NoPointYet:
                    return False
                if not found or (other := canonical_json(found[1])) == name:
                    break
                if other not in past and (other in self.points or accept(found[1])):
                    return False
                self._reject(*found)
            if not found or other != name:
                return False
            past.add(name)
            self.adopt(name, found[0])
        return True

    def _suggestions(self, accept: Accept) -> Iterator[tuple[Any, Point]]:
        try:
            if self._repeats is None:
                self._repeats = len(self.points)
                if len(self.points) > RETRACED or not self._retrace(accept):
                    self._restart(len(self.points))
            for attempt in itertools.count():
                if self._error:
                    raise self._error
                if self.exhausted or attempt >= 10 * MODEL_TRIES + self._repeats or not (found := self.suggest()):
                    break
                yield found
        except NoPointYet:
            raise
        except Exception as error:
            log.debug("The sampler failed.", exc_info=True)
            raise SweepError(self._redact(f"search.sampler: {self.kind.__name__} failed: {error}")) from None

    def _close(self, handle: Any, outcome: Losses | None) -> None:
        try:
            self.complete(handle, outcome)
        except Exception as error:  # raised at the next point, since the trial that ended must be settled first
            self._error = error

    def _reject(self, handle: Any, point: Point) -> None:
        self._close(handle, self.outcomes.get(canonical_json(point)))

    def _fallback(self) -> Iterator[Point]:
        """No point is ours. The cell ends when the class has no new one."""
        if not self.exhausted:
            log.warning(f"{self.kind.__name__} keeps to points that have run or are ruled out, so its search ends.")
        return iter(())


def interrupt_sampler(frame: FrameType | None) -> None:
    """For a signal handler. A user's class may block the driver's loop, and at these two places an error is safe."""
    guarded = CustomSampler._suggestions.__code__, CustomSampler._close.__code__
    if frame and any(caller.f_code in guarded for caller, _ in traceback.walk_stack(frame)):
        raise SweepError("it was interrupted")


class OptunaSampler(CustomSampler):
    def begin(self, points: dict[str, Point]) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._study = new_study(self.build(), len(self.objectives))
        self._study.stop = lambda: setattr(self, "exhausted", True)  # a grid sampler calls this after its last point
        for name, point in points.items():
            self._study.enqueue_trial({key: to_value(self.axes[key], x) for key, x in point.items()})
            self.adopt(name, self.suggest()[0])

    def suggest(self) -> tuple[Any, Point]:
        def pick(key: str, axis: Searched) -> Any:
            if isinstance(axis, Choice):
                return trial.suggest_categorical(key, options(axis))
            if not isinstance(axis, Interval):
                return trial.suggest_float(key, 0, 1)
            ask, step = (trial.suggest_int, 1) if "int" in axis.form else (trial.suggest_float, None)
            return ask(key, *axis.ends(), step=step if axis.log else axis.step, log=axis.log)

        with warnings.catch_warnings(action="ignore"):
            trial = self._study.ask()
            return trial, self.cell.draw(lambda key, axis: to_coordinate(key, axis, pick(key, axis)))
