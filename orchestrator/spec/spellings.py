"""Tells 1 from 1.0 under `params`. An id covers neither spelling, so it belongs to the one that had it first."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from orchestrator.core.records import Definition
from orchestrator.core.values import digest


class Spelling(NamedTuple):
    """A trial's id and group before spellings count, and where its params hold a whole float."""

    id: str
    group: str
    floats: tuple[str, ...]


def whole_floats(params: Any) -> tuple[str, ...]:
    return tuple(sorted(_places(params, "")))


def _places(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, float) and value.is_integer():
        yield path
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, f"{path}.{name}")


class Spellings:
    def __init__(self, stored: Iterable[Definition] = ()) -> None:
        self._stored: dict[str, tuple[str, ...]] = {}
        self._owners: dict[str, tuple[str, ...]] = {}
        for record in stored:
            self._stored[record.id] = floats = whole_floats(record.config.get("params"))
            self._owners.setdefault(record.group, floats)

    def names(self, spelling: Spelling) -> tuple[str, str]:
        """Its id and its group."""
        name, group, floats = spelling
        owns_group = not self._was_second(group, floats) and self._owners.setdefault(group, floats) == floats
        if name in self._stored:
            owns = self._stored[name] == floats
        else:
            owns = owns_group and not self._was_second(name, floats)
        return name if owns else digest([name, floats]), group if owns_group else digest([group, floats])

    def _was_second(self, name: str, floats: tuple[str, ...]) -> bool:
        """Whether the store knows it by its other name, though the first spelling never ran."""
        return bool(self._stored) and ((other := digest([name, floats])) in self._stored or other in self._owners)
