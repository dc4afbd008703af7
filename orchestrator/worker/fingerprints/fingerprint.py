"""Records all state that can be reached from some objects, so that any later change to it is noticed."""

import builtins
import gc
import itertools
import operator
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from orchestrator.worker.fingerprints import arrays, parts
from orchestrator.worker.fingerprints.libraries import LibraryGlobals, is_importable
from orchestrator.worker.fingerprints.parts import Kind, PartsReader

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
SIZED_TYPES = frozenset({dict, list, set})
MIN_LONG_LIST = 1000
IMMUTABLE_TYPE_FLAG = 1 << 8  # among a class's `__flags__`


class Fingerprint:
    """The state of some objects, and of all that they lead to, at one moment. It keeps those objects alive.

    It does not look into installed modules, their classes and functions or their globals. Nor does it look into the
    modules, classes and functions of the user's, except for the modules among its roots and what those define.

    Attributes:
        module_names: The modules of all classes and functions that were reached, and the modules that were reached.
        is_constant: Nothing was reached that could change.
    """

    def __init__(self, roots: Iterable[object], libraries: LibraryGlobals) -> None:
        roots = list(roots)
        self.module_names: set[str] = set()
        self._libraries = libraries
        self._own_modules = {id(root): vars(root) for root in roots if isinstance(root, ModuleType)}
        self._own_module_names = {namespace.get("__name__") for namespace in self._own_modules.values()}
        # Most objects are plain, and the parts of all those are fetched in a few calls that run in C.
        self._plain: list[object] = []
        self._dicts: list[dict[object, object]] = []
        self._sized: list[Any] = []
        self._readers: list[tuple[PartsReader, object]] = []
        self._text_lists: list[tuple[list[object], list[object]]] = []  # each with its copy
        self._kept_alive: list[object] = []  # so that no other object can get the address of one of these
        try:
            self._walk(roots)
            self._parts: list[object] | None = self._read_parts()
        except Exception:  # what cannot be read counts as changed
            self._parts = None
        self.is_constant = self._parts == [] and not self._text_lists

    def has_changed(self) -> bool:
        """Tell whether anything differs from when the fingerprint was taken. If that cannot be told, it does."""
        if self._parts is None:
            return True
        try:
            if any(texts != copy for texts, copy in self._text_lists):
                return True
            return not _are_same(self._parts, self._read_parts())
        except Exception:
            return True

    def classes_of(self, module_name: str) -> list[type]:
        """Return the classes that were looked into and that name this module as theirs."""
        classes = [value for _, value in self._readers if isinstance(value, type)]
        return [cls for cls in classes if cls.__module__ == module_name]

    def _read_parts(self) -> list[object]:
        found = gc.get_referents(*self._plain)
        found += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        found += map(len, self._sized)  # an item may have moved from one container's end to the next one's start
        for read, value in self._readers:
            found += read(value)
            found.append(type(value))
        return found

    def _walk(self, roots: list[object]) -> None:
        """Find all objects that can be reached, and note for each how its parts are read."""
        visited: dict[int, object] = {}
        kinds: dict[type, Kind | PartsReader] = {}
        unvisited = roots
        while unvisited:
            found: list[object] = []
            for value in unvisited:
                cls = type(value)  # `isinstance` would run the code of a proxy object
                if cls in SCALAR_TYPES or id(value) in visited:
                    continue
                visited[id(value)] = value
                if issubclass(cls, ModuleType | type | FunctionType):
                    found += self._visit_definition(value)
                    continue
                if cls not in kinds:
                    kinds[cls] = parts.classify(cls)
                found += self._visit(value, kinds[cls])
            unvisited = found

    def _visit(self, value: Any, kind: Kind | PartsReader) -> list[object]:
        """Note how an object's parts are read, and return them."""
        cls = type(value)
        if kind is Kind.VALUE or kind is Kind.OPAQUE:
            self.module_names.add(cls.__module__)
            return []
        if cls is tuple or cls is frozenset:
            return list(value)
        if value in self._libraries:
            return []
        if kind is not Kind.PLAIN:
            found = [cls, *self._add_reader(kind, value)]
            if kind is arrays.array_parts:
                objects = arrays.objects_in_array(value)
                self._kept_alive.append(objects)
                found += objects
            return found
        if cls is dict and "__builtins__" in value and "__name__" in value:
            return self._visit_globals(value)
        if cls is list and len(value) >= MIN_LONG_LIST and set(map(type, value)) == {str}:
            # Comparing two lists skips identical items without touching them. It would take 1.0 for 1, though.
            self._text_lists.append((value, list(value)))
            return []
        return self._visit_plain(value)

    def _visit_plain(self, value: Any) -> list[object]:
        cls = type(value)
        if value is vars(builtins):
            return []
        self._plain.append(value)
        if cls in SIZED_TYPES:
            self._sized.append(value)
        # Python makes an object's dict only when it is asked for, and the collector then sees other parts.
        found = [] if cls in SIZED_TYPES else [arrays.attributes_of(value)]
        if issubclass(cls, dict):
            self._dicts.append(value)
            found += dict.keys(value)
        return found + gc.get_referents(value)

    def _visit_globals(self, namespace: dict[str, object]) -> list[object]:
        """Visit a function's globals. They are no module's if the function was pickled, as from a notebook."""
        name = str(namespace["__name__"])
        self.module_names.add(name)
        if arrays.attributes_of(sys.modules.get(name)) is namespace:
            return []
        return self._add_reader(parts.namespace_parts, namespace)

    def _visit_definition(self, value: Any) -> list[object]:
        """Visit a module, a class or a function."""
        if issubclass(type(value), ModuleType):
            namespace = arrays.attributes_of(value) or {}
            name = str(namespace.get("__name__"))
            self.module_names.add(name)
            was_loaded_by_path = sys.modules.get(name) is not value and self._libraries.is_users_module(value)
            is_followed = id(value) in self._own_modules or was_loaded_by_path
            return self._add_reader(parts.namespace_parts, namespace) if is_followed else []

        is_class = issubclass(type(value), type)
        if is_class and value.__flags__ & IMMUTABLE_TYPE_FLAG:
            return []
        names = {str(value.__module__)}
        if not is_class:  # a wrapper takes on the `__module__` of what it wraps
            names.add(str(value.__globals__.get("__name__")))
        self.module_names |= names
        if names.isdisjoint(self._own_module_names) and is_importable(value):
            return []
        return self._add_reader(parts.class_parts if is_class else parts.function_parts, value)

    def _add_reader(self, read: PartsReader, value: object) -> list[object]:
        self._readers.append((read, value))
        return read(value)


def _are_same(before: list[object] | tuple[object, ...], after: list[object] | tuple[object, ...]) -> bool:
    """Tell whether two sequences hold the same objects, or equal values in their place."""
    if len(before) != len(after):
        return False
    replaced_positions = itertools.compress(itertools.count(), map(operator.is_not, before, after))
    return all(_is_equal_value(before[position], after[position]) for position in replaced_positions)


def _is_equal_value(before: Any, after: Any) -> bool:
    cls = type(before)
    if cls is not type(after):
        return False
    if cls in (int, str, bytes):
        return bool(before == after)
    if cls is tuple:
        return _are_same(before, after)
    # The texts tell 0.0 from -0.0, and are equal for two NaNs.
    return parts.classify(cls) is Kind.VALUE and repr(before) == repr(after) and (cls is float or before == after)
