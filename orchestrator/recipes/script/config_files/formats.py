"""Defines what the readers and writers of the three formats have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

KeyPath = tuple[str | int, ...]  # the keys and the list indexes that lead to a value
# A file's content as plain dicts and lists. Its keys are texts, and a number may be given as a text too.
Outline = dict[str, Any]


class BrokenFile(Exception):
    """A config file cannot be read. The text is a clause that gives the reason."""

    def __init__(self, reason: str, line: int = 1) -> None:
        super().__init__(reason)
        self.line = line


class Change(NamedTuple):
    """A value to put into a file. All of its path exists there, except perhaps the last key."""

    path: KeyPath
    value: object


class Format(NamedTuple):
    """How the files of one format are read and rewritten."""

    name: str
    read: Callable[[str], object]  # returns the outline of a text, or raises BrokenFile
    rewrite: Callable[[str, Sequence[Change]], str]  # leaves the meaning of all else as it is, for any reader
    has_null: bool = True


def apply(changes: Sequence[Change], document: Any) -> None:
    """Make the changes in nested mappings and lists, in place."""
    for path, value in changes:
        container = document
        for key in path[:-1]:
            container = container[key]
        container[path[-1]] = value


def float_text(number: float) -> str:
    """Return a finite float in a spelling that is a number in JSON and in both versions of YAML.

    Python writes `1e-05`, which YAML 1.1 reads as text since it has no dot.
    """
    text = repr(float(number))
    return text if "." in text else text.replace("e", ".0e")
