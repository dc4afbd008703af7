"""Defines the tree that a spec is read into, in which every value knows its file and line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem


@dataclass(frozen=True, slots=True)
class Origin:
    """The place at which a value was written, and the folder that its paths start from."""

    source: str  # a file's name, or a label such as <override>
    line: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.line}"

    def problem(self, message: str) -> Problem:
        """Return a problem that points at this place."""
        return Problem(place=str(self), message=message)


@dataclass(slots=True)
class Node:
    """A scalar, a list of nodes or a mapping to nodes. A mapping's entries carry the line of their key."""

    value: Any
    origin: Origin
    # These measure the tree beneath the node, so that each YAML alias to it counts in full against the limits.
    size: int = 1
    depth: int = 0
    characters: int = 0

    def data(self) -> Any:
        """Return the value as nested lists and dicts, without origins."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        return self.value

    def as_list(self) -> list["Node"]:
        """Return the items of a list. A node that is no list is returned as the only item."""
        return self.value if isinstance(self.value, list) else [self]
