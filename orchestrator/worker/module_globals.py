"""Notices when a trial changes a global of the user's modules, which later trials on the same worker would see."""

import argparse
import os
import sys
from collections.abc import Collection, Iterable
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    import torch

SCALAR_TYPES = (bool, int, float, str)
NAMESPACE_TYPES = (argparse.Namespace, SimpleNamespace)
# Settings are looked for inside a global only down to this depth, and only in dicts up to this size.
MAX_DEPTH = 3
MAX_ENTRIES = 200


def module_file(module: object) -> str:
    """Return the path of a module's file, or an empty text. This does not trigger a lazy module's `__getattr__`."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


class _WatchedGlobal(NamedTuple):
    module: ModuleType
    name: str
    fingerprint: object  # as it was just after the import


class GlobalsWatcher:
    """Compares the globals of the user's modules with what they were just after their import."""

    def __init__(self) -> None:
        self._watched: list[_WatchedGlobal] = []
        self._user_module_names: set[str] = set()

    def watch(self, modules: Collection[ModuleType]) -> None:
        """Take the present globals of these modules as the ones to compare with."""
        self._user_module_names |= {module.__name__ for module in modules}
        for module in modules:
            for name, value in list(vars(module).items()):
                if name.startswith("__"):
                    continue
                fingerprint = self._fingerprint(value)
                if fingerprint not in (None, {}):
                    self._watched.append(_WatchedGlobal(module=module, name=name, fingerprint=fingerprint))

    def forget(self, modules: Iterable[ModuleType]) -> None:
        """Stop watching these modules, and drop all references to them."""
        forgotten = list(modules)
        self._watched = [watched for watched in self._watched if watched.module not in forgotten]

    def changed(self) -> list[str]:
        """Return a text such as "counter in train.py" for each global that has changed."""
        return [
            f"{name} in {os.path.basename(module_file(module))}"
            for module, name, original in self._watched
            if _differs(original, self._fingerprint(vars(module).get(name)))
        ]

    def _fingerprint(self, value: object, depth: int = 0) -> object:
        """Return a cheap summary of what a result could rest on in a value, or None if the value is not followed.

        That is a scalar's text, a list's length, the versions of a model's parameters, or a dict of such summaries.
        Types are asked of `type(value)`, since `isinstance` would run the code of a proxy object.
        """
        kind = type(value)
        if kind in SCALAR_TYPES:
            return repr(value)
        if kind is list:
            return len(cast("list[object]", value))
        if issubclass(kind, sys.modules["torch"].nn.Module):
            parameters = cast("torch.nn.Module", value).parameters()
            return [parameter._version for parameter in parameters if not parameter.is_inference()]
        entries = self._entries(value)
        if entries is None or len(entries) > MAX_ENTRIES or depth >= MAX_DEPTH:
            return None
        fingerprints = {}
        for name, entry in dict.items(entries):  # not a subclass's own method, which could do anything
            if not str(name).startswith("__"):
                fingerprint = self._fingerprint(entry, depth + 1)
                if fingerprint is not None:
                    fingerprints[name] = fingerprint
        return fingerprints

    def _entries(self, value: object) -> dict[object, object] | None:
        """Return a dict itself, or the attributes of a namespace or of the user's own class or object, or else None."""
        kind = type(value)
        defining_class = value if issubclass(kind, type) else kind
        if defining_class.__module__ in self._user_module_names or kind in NAMESPACE_TYPES:
            return dict(getattr(value, "__dict__", ()))
        return cast("dict[object, object]", value) if issubclass(kind, dict) else None


def _differs(original: object, present: object) -> bool:
    """Tell whether a fingerprint has changed. A new key is not a change, since that is how a cache fills."""
    if isinstance(original, dict) and isinstance(present, dict):
        return any(_differs(fingerprint, present.get(name)) for name, fingerprint in original.items())
    return original != present
