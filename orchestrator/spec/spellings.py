"""Gives different ids to trials whose `params` differ only in how a whole number is spelled, as 1 or as 1.0.

A digest treats both spellings alike, but the user's code can tell them apart. So the plain id belongs to the spelling
that had it first, and any other spelling gets an id that also covers where its whole floats are.

The plain id is the digest in which 1 and 1.0 are alike, and a spelled id is the other kind. A group, which is the id
that the trials of one configuration share across seeds, is plain or spelled in the same way.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.core.records import Definition
from orchestrator.core.values import digest

FloatPaths = tuple[str, ...]  # the paths within `params` that hold a whole float


class Spelling(NamedTuple):
    """A trial's plain id and group, in which spellings do not count, and where its params hold a whole float."""

    id: str
    group: str
    floats: FloatPaths


def whole_floats(params: object) -> FloatPaths:
    """Return the sorted paths at which the params hold a float such as 1.0."""
    return tuple(sorted(_whole_float_paths(params, "")))


def _whole_float_paths(value: object, path: str) -> Iterator[str]:
    if isinstance(value, float):
        if value.is_integer():
            yield path
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _whole_float_paths(item, f"{path}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _whole_float_paths(item, f"{path}.{index}")


def _spelled_id(plain_id: str, floats: FloatPaths) -> str:
    """Return the id, or the group, of a spelling that does not own the plain one."""
    return digest([plain_id, floats])


class Spellings:
    """Remembers which spelling owns each id and group. The trials in `stored` came first."""

    def __init__(self, stored: Iterable[Definition] = ()) -> None:
        self._stored_floats: dict[str, FloatPaths] = {}  # by trial id
        self._group_owners: dict[str, FloatPaths] = {}
        for record in stored:
            floats = whole_floats(record.config.get("params"))
            self._stored_floats[record.id] = floats
            self._group_owners.setdefault(record.group, floats)

    def names(self, spelling: Spelling) -> tuple[str, str]:
        """Return a trial's final id and group, each plain if its spelling owns the plain one, and spelled otherwise.

        Stored trials keep what they have. A group that nobody owns yet is recorded as owned by this spelling, and an id
        that is not stored goes to the owner of its group.
        """
        floats = spelling.floats
        if self._is_stored_by_spelled_id(spelling.group, floats):
            owns_group = False
        else:
            owner = self._group_owners.setdefault(spelling.group, floats)
            owns_group = owner == floats

        if spelling.id in self._stored_floats:
            owns_id = self._stored_floats[spelling.id] == floats
        else:
            owns_id = owns_group and not self._is_stored_by_spelled_id(spelling.id, floats)

        trial_id = spelling.id if owns_id else _spelled_id(spelling.id, floats)
        group = spelling.group if owns_group else _spelled_id(spelling.group, floats)
        return trial_id, group

    def has(self, plain_id: str, floats: FloatPaths) -> bool:
        """Tell whether some trial has this plain id or group, or its spelled form."""
        is_plain = plain_id in self._stored_floats or plain_id in self._group_owners
        return is_plain or self._is_stored_by_spelled_id(plain_id, floats)

    def _is_stored_by_spelled_id(self, plain_id: str, floats: FloatPaths) -> bool:
        """Tell whether a stored trial has the spelled form of this plain id or group.

        Such a trial keeps that form, even if the spelling that owned the plain one never ran and so is not stored.
        """
        if not self._stored_floats:
            return False
        spelled_id = _spelled_id(plain_id, floats)
        return spelled_id in self._stored_floats or spelled_id in self._group_owners
