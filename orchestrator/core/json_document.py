"""Lets the objects that the API returns be read like the JSON that the commands print."""

from collections.abc import Iterator, KeysView
from typing import Any


class JsonDocument:
    """An object whose JSON fields can be read by key, tested with `in` and listed, as those of a dict can."""

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        raise NotImplementedError

    def keys(self) -> KeysView[str]:
        """Return the names of the document's fields."""
        return self.to_json().keys()

    def __getitem__(self, name: str) -> Any:
        return self.to_json()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())
