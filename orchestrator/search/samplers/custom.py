"""Runs a sampler that a spec names by its class. It sees the axes by their own keys, ranges and values."""

import inspect
import itertools
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from orchestrator.core.errors import SweepError
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import canonical_json
from orchestrator.search.samplers.axis_values import options, to_coordinate, to_value
from orchestrator.search.samplers.interface import (
    SUGGESTIONS_PER_POINT,
    Accept,
    Handle,
    NoPointYet,
    Sampler,
    Suggestion,
)
from orchestrator.search.samplers.optuna_study import new_study, tell_study
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point

if TYPE_CHECKING:
    from optuna import Trial

log = logging.getLogger(__name__)

SEED_ARGUMENTS = ("seed", "random_state_seed", "random_state")  # the names that constructors give their seed
SEED_RANGE = 2**31
MAX_RETRACED_POINTS = 500  # with more stored points, asking for each again would hold up the start
MAX_REFUSED_SUGGESTIONS = 10 * SUGGESTIONS_PER_POINT  # in a row, not counting those that repeat stored points


class CustomSampler(Sampler[Handle]):
    """Adapts a user's class. It is built when the first point is asked for, and then led through the stored points.

    A subclass for each library defines `begin`, `suggest` and `complete`.

    Attributes:
        kind: The user's class.
        given: The names of the arguments that the spec gives to its constructor.
        exhausted: Whether the instance has said that it has no more points.
    """

    def __init__(self, cell: Cell, settings: Settings, kind: type, build: Callable[..., Any], redact: Redactor) -> None:
        """`build` calls the class with the spec's arguments, and with any further ones that it is given."""
        super().__init__(cell, settings)
        self.kind = kind
        self.axes = cell.dimensions()
        self.given = set(getattr(self.search.sampler, "args", ()))
        self.exhausted = False
        self._build = build
        self._redact = redact
        self._start_point_count = 0  # the spec's start points that came before the first suggestion
        self._points_at_first_ask: int | None = None  # a seeded class may suggest all of those again
        self._points_at_build = 0  # those that the present instance began with
        self._deferred_error: Exception | None = None

    def begin(self, points: dict[str, Point]) -> None:
        """Make a new instance of the class, and tell it of these points."""
        raise NotImplementedError

    def suggest(self) -> tuple[Handle, Point] | None:
        """Return the instance's next point with its handle, or None if it has no more."""
        raise NotImplementedError

    def complete(self, handle: Handle, outcome: Losses | None) -> None:
        """Tell the instance the outcome of one of its points. None is a failure."""
        raise NotImplementedError

    def build(self, **defaults: object) -> Any:
        """Return a new instance of the user's class.

        Besides the spec's arguments, it gets a seed and the `defaults`, as far as its constructor names them and the
        spec does not set them.
        """
        if self.given.isdisjoint(SEED_ARGUMENTS):
            seed = self._seed(self._points_at_build) % SEED_RANGE
            defaults |= dict.fromkeys(SEED_ARGUMENTS, seed)
        open_arguments = inspect.signature(self.kind).parameters.keys() - self.given
        return self._build(**{name: value for name, value in defaults.items() if name in open_arguments})

    def add(self, point: Point, given: bool = False) -> None:
        only_start_points_so_far = self._start_point_count == len(self.points)
        if given and only_start_points_so_far:
            self._start_point_count += 1
        super().add(point)

    def _suggestions(self, accept: Accept) -> Iterator[Suggestion[Handle]]:
        """Yield the instance's suggestions, and turn any error of the user's class into a SweepError."""
        try:
            if self._points_at_first_ask is None:
                self._points_at_first_ask = len(self.points)
                self._catch_up(accept)
            for attempt in itertools.count():
                if self._deferred_error:
                    raise self._deferred_error
                if self.exhausted or attempt >= MAX_REFUSED_SUGGESTIONS + self._points_at_first_ask:
                    return
                suggested = self.suggest()
                if suggested is None:
                    return
                handle, point = suggested
                yield Suggestion(handle=handle, point=point)
        except NoPointYet:
            raise
        except Exception as error:
            log.debug("The sampler failed.", exc_info=True)
            raise SweepError(self._redact(f"search.sampler: {self.kind.__name__} failed: {error}")) from None

    def _catch_up(self, accept: Accept) -> None:
        """Build an instance that knows the stored points: by having it suggest them again, or else by telling it.

        Having them suggested again is preferred, since that also restores the instance's random state. The spec's start
        points were never its suggestions, so it is always told of those.
        """
        was_retraced = len(self.points) <= MAX_RETRACED_POINTS and self._retrace(accept)
        if not was_retraced:
            self._restart(len(self.points))

    def _restart(self, known_count: int) -> None:
        """Replace the instance by a new one that is told of the first `known_count` points."""
        known_points = dict(itertools.islice(self.points.items(), known_count))
        self._points_at_build = len(known_points)
        self._open_handles = {}
        self.exhausted = False
        self.begin(known_points)

    def _retrace(self, accept: Accept) -> bool:
        """Build a new instance, and return whether it suggests the stored points again in their order.

        If so, it has the state that the instance of the earlier run had. If not, the caller must replace it.
        """
        self._restart(self._start_point_count)
        names = list(self.points)
        earlier_names = set(names[: self._start_point_count])
        for name in names[self._start_point_count :]:
            if not self._retrace_point(name, earlier_names, accept):
                return False
            earlier_names.add(name)
        return True

    def _retrace_point(self, name: str, earlier_names: set[str], accept: Accept) -> bool:
        """Return whether the named point is the instance's next suggestion, apart from ones that were turned down.

        `earlier_names` are the points that came before it. A suggestion that repeats one of those, or that `accept`
        refuses, was turned down in the earlier run too and is skipped. Any other means that the instance has diverged.
        """
        for _ in range(MAX_REFUSED_SUGGESTIONS + self._start_point_count):
            try:
                suggested = self.suggest()
            except NoPointYet:
                return False
            if suggested is None:
                return False
            handle, point = suggested
            suggested_name = canonical_json(point)
            if suggested_name == name:
                self.adopt(name, handle)
                return True
            would_have_run = suggested_name not in earlier_names and (suggested_name in self.points or accept(point))
            if would_have_run:
                return False
            self._reject(handle, point)
        return False

    def _close(self, handle: Handle, outcome: Losses | None) -> None:
        try:
            self.complete(handle, outcome)
        except Exception as error:
            # It is raised when the next point is asked for, since the end of this trial must be dealt with first.
            self._deferred_error = error

    def _reject(self, handle: Handle, point: Point) -> None:
        """Close a suggestion that will not run, with the point's outcome if it has run before."""
        self._close(handle, self.outcomes.get(canonical_json(point)))

    def _fallback_points(self) -> Iterator[Point]:
        """Yield nothing, since every point must be the class's own. The cell ends when the class has no new one."""
        if not self.exhausted:
            log.warning(f"{self.kind.__name__} keeps to points that have run or are ruled out, so its search ends.")
        return iter(())


def interrupt_sampler(frame: FrameType | None) -> None:
    """Raise SweepError from a signal handler, if the interrupted frame lies inside a call to a user's sampler.

    A user's class may block the driver's loop, which then cannot react to the signal. Raising is safe inside
    `_suggestions` and `_close`, since both catch any error of that class. Anywhere else this does nothing.
    """
    if frame is None:
        return
    safe_places = (CustomSampler._suggestions.__code__, CustomSampler._close.__code__)
    if any(caller.f_code in safe_places for caller, _ in traceback.walk_stack(frame)):
        raise SweepError("it was interrupted")


class OptunaSampler(CustomSampler["Trial"]):
    """Adapts any Optuna sampler, through a study of its own."""

    def begin(self, points: dict[str, Point]) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._study = new_study(self.build(), len(self.objectives))
        # A grid sampler stops its study after its last point.
        self._study.stop = self._mark_exhausted  # type: ignore[method-assign]
        for name, point in points.items():
            self._study.enqueue_trial({key: to_value(self.axes[key], coordinate) for key, coordinate in point.items()})
            trial, _ = self.suggest()
            self.adopt(name, trial)

    def _mark_exhausted(self) -> None:
        self.exhausted = True

    def suggest(self) -> tuple["Trial", Point]:
        with warnings.catch_warnings(action="ignore"):
            trial = self._study.ask()
            point = self.cell.draw(lambda key, axis: to_coordinate(key, axis, _suggest_value(trial, key, axis)))
        return trial, point

    def complete(self, handle: "Trial", outcome: Losses | None) -> None:
        tell_study(handle, outcome)


def _suggest_value(trial: "Trial", key: str, axis: Searched) -> object:
    """Ask an Optuna trial for one axis, with the axis's own options or range. Optuna allows no step on a log scale."""
    if isinstance(axis, Choice):
        return trial.suggest_categorical(key, options(axis))
    if not isinstance(axis, Interval):
        return trial.suggest_float(key, 0, 1)
    low, high = axis.ends()
    if "int" in axis.form:
        step = 1 if axis.log else int(axis.step or 1)
        return trial.suggest_int(key, int(low), int(high), step=step, log=axis.log)
    return trial.suggest_float(key, low, high, step=None if axis.log else axis.step, log=axis.log)
