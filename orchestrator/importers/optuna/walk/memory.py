"""Keeps a walk's variables true where it is not known whether a piece of code runs, or how often."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from orchestrator.importers.optuna.walk.values import (
    CODE_TYPES,
    NO_DECIDERS,
    SCALAR_TYPES,
    Deciders,
    External,
    Method,
    Namespace,
    NeedsDecision,
    Raises,
    Unknown,
)

Result = TypeVar("Result")
MISSING = object()


@dataclass
class _Write:
    """A variable, an attribute or an item that doubtful code has set."""

    namespace: Namespace
    key: object
    before: object
    after: object = MISSING


@dataclass
class Doubt:
    """A stretch of code that may not run."""

    deciders: Deciders
    is_condition: bool  # it is a branch of an `if`, as opposed to a loop's body or a callback
    writes: dict[tuple[int, object], _Write] = field(default_factory=dict)


@dataclass
class _Branch(Generic[Result]):
    doubt: Doubt
    results: list[Result]  # empty if the branch raises


class Memory:
    """Makes all writes of a walk, and knows which containers can no longer be trusted.

    Attributes:
        doubts: The stretches of doubtful code that the walk is in, the outermost first.
    """

    def __init__(self) -> None:
        self.doubts: list[Doubt] = []
        self._spoiled: dict[int, tuple[object, Deciders]] = {}  # by id. Holding the container keeps its id taken

    def store(self, namespace: Namespace, key: object, value: object) -> None:
        """Set a variable, an attribute or a dict's item."""
        if self.doubts:
            write = _Write(namespace=namespace, key=key, before=namespace.get(key, MISSING))
            self.doubts[-1].writes.setdefault((id(namespace), key), write)
        namespace[key] = value

    def spoil(self, container: object, *causes: object) -> None:
        """Note that it is no longer known which items a list or a dict has, because of these values or a doubt."""
        deciders = self.unknown(*causes).deciders.union(*(doubt.deciders for doubt in self.doubts))
        if id(container) in self._spoiled:
            deciders |= self._spoiled[id(container)][1]
        self._spoiled[id(container)] = (container, deciders)

    def is_whole(self, value: object) -> bool:
        """Tell whether a value is a container of which each item is there for sure, though some may be unknown."""
        return isinstance(value, list | tuple | dict | str | range | frozenset) and id(value) not in self._spoiled

    def is_known(self, value: object) -> bool:
        """Tell whether a value is made only of Python's own types, with nothing unknown in it."""
        return all(isinstance(part, SCALAR_TYPES) or self.is_whole(part) for part in parts_of(value))

    def unknown(self, *sources: object) -> Unknown:
        """Return the unknown value that is computed from these."""
        deciders = NO_DECIDERS
        may_be_code = False
        for part in parts_of(sources):
            if isinstance(part, Unknown):
                deciders |= part.deciders
                may_be_code |= part.may_be_code
            elif isinstance(part, CODE_TYPES):
                may_be_code = True
            elif id(part) in self._spoiled:
                deciders |= self._spoiled[id(part)][1]
        return Unknown(deciders=deciders, may_be_code=may_be_code)

    def require_decided(self, *values: object) -> None:
        """Raise NeedsDecision if a decider's value would say more about one of these values."""
        deciders = self.unknown(*values).deciders
        if deciders:
            raise NeedsDecision(min(deciders))

    def either(self, first: object, second: object, deciders: Deciders) -> object:
        """Return the value that stands for one of two, where the deciders may say which."""
        if first is second:
            return first
        is_comparable = isinstance(first, (*SCALAR_TYPES, External)) and type(first) is type(second)
        if is_comparable and first == second:
            return first
        return self.unknown(first, second, Unknown(deciders))

    @contextlib.contextmanager
    def perhaps(self, deciders: Deciders, is_condition: bool = False) -> Iterator[None]:
        """Walk code that may not run. Afterwards, what it has changed is unknown."""
        doubt = Doubt(deciders=deciders, is_condition=is_condition)
        with self._undone(doubt):
            yield
        self._join(doubt, Doubt(deciders=deciders, is_condition=is_condition))

    def both(self, deciders: Deciders, first: Callable[[], Result], second: Callable[[], Result]) -> list[Result]:
        """Walk two branches of which one runs, and return the results of those that do not raise."""
        branches = [self._branch(deciders, walk) for walk in (first, second)]
        surviving = [branch for branch in branches if branch.results]
        if not surviving:
            raise Raises
        self._join(surviving[0].doubt, surviving[-1].doubt)
        return [branch.results[0] for branch in surviving]

    def _branch(self, deciders: Deciders, walk: Callable[[], Result]) -> _Branch[Result]:
        branch: _Branch[Result] = _Branch(doubt=Doubt(deciders=deciders, is_condition=True), results=[])
        with self._undone(branch.doubt):
            branch.results.append(walk())
        return branch

    @contextlib.contextmanager
    def _undone(self, doubt: Doubt) -> Iterator[None]:
        """Keep the block's writes in `doubt`, and undo them at its end. The program's exception ends only the block."""
        self.doubts.append(doubt)
        try:
            with contextlib.suppress(Raises):
                yield
        finally:
            self.doubts.pop()
        for write in doubt.writes.values():
            write.after = write.namespace.get(write.key, MISSING)
            if write.before is MISSING:
                write.namespace.pop(write.key, None)
            else:
                write.namespace[write.key] = write.before

    def _join(self, first: Doubt, second: Doubt) -> None:
        """Store what holds after one of two undone branches has run."""
        for place, write in (first.writes | second.writes).items():
            outcomes = [
                doubt.writes[place].after if place in doubt.writes else write.before for doubt in (first, second)
            ]
            present = [outcome for outcome in outcomes if outcome is not MISSING]
            if len(present) < len(outcomes):  # code that reads it must have come through the branch that sets it
                self.spoil(write.namespace, Unknown(first.deciders))
            if present:
                self.store(write.namespace, write.key, self.either(present[0], present[-1], first.deciders))


def parts_of(value: object) -> Iterator[object]:
    """Yield a value and all that lies in it, through lists, tuples, dicts and the receivers of methods."""
    seen: set[int] = set()
    unvisited = [value]
    while unvisited:
        part = unvisited.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, list | tuple):
            unvisited.extend(part)
        elif isinstance(part, dict):
            unvisited.extend(part.values())
        elif isinstance(part, Method):
            unvisited.append(part.receiver)
