"""Undoes the monkey patches that a trial has made to modules and classes."""

import builtins
import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterable
from types import ModuleType
from typing import NamedTuple

from orchestrator.trial.overlay import is_installed, on_disk

OFTEN_PATCHED = ("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim", "random", "time")
INDENTED_IMPORT = re.compile(r"^[ \t]+(?:from ([\w.]+) )?import ([\w.]+)", re.MULTILINE)
IMMUTABLE_TYPE_FLAG = 1 << 8  # among a class's `__flags__`


class _Namespace(NamedTuple):
    """A module or a class, with the attributes that it is to have."""

    owner: ModuleType | type
    attributes: dict[str, object]


class MonkeyPatches:
    """Remembers the attributes of the user's modules, of the libraries that those name, and of their classes."""

    def __init__(self, user_modules: Collection[ModuleType], is_local: Callable[[str], bool]) -> None:
        """`is_local` tells whether a file is the user's own code."""
        self._is_local = is_local
        self._namespaces: list[_Namespace] = []
        self._known_function_ids: set[int] = set()
        self._awaited_names = _imported_inside_functions(user_modules)
        self._watch(_with_classes({*_likely_targets(user_modules), *self._take_arrived_libraries()}))

    def _watch(self, owners: Iterable[ModuleType | type]) -> None:
        watched = {id(namespace.owner) for namespace in self._namespaces}
        for owner in owners:
            if id(owner) not in watched:
                self._namespaces.append(_Namespace(owner=owner, attributes=dict(vars(owner))))
                self._known_function_ids.update(id(value) for value in vars(owner).values() if callable(value))

    def _take_arrived_libraries(self) -> list[ModuleType]:
        """Return the libraries that the user's functions import, and that have been loaded since the last call."""
        names = {name for name in self._awaited_names if isinstance(sys.modules.get(name), ModuleType)}
        self._awaited_names -= names
        modules = [sys.modules[name] for name in names]
        return [module for module in modules if not self._is_local(vars(module).get("__file__") or "")]

    def watch_new_libraries(self) -> bool:
        """Watch the libraries that the trial was the first to import. Return False if it has patched one already.

        What such a patch has replaced is not known, so only a new process is rid of it.
        """
        libraries = self._take_arrived_libraries()
        if not libraries:
            return True
        owners = _with_classes(set(libraries))
        self._watch(owners)
        return not self._hold_users_function(owners)

    def has_patched_libraries(self) -> bool:
        """Tell whether a watched library holds a function of the user's. What that has replaced is not known."""
        owners = (namespace.owner for namespace in self._namespaces)
        return self._hold_users_function(owner for owner in owners if _is_of_library(owner))

    def _hold_users_function(self, owners: Iterable[ModuleType | type]) -> bool:
        functions = (_unwrap(value) for owner in owners for value in list(vars(owner).values()) if callable(value))
        files = {_source_file(function) for function in functions}
        return any(self._is_local(file) for file in files)

    def undo(self) -> bool:
        """Put back the functions that the trial replaced, and remove added methods. Return whether there were any."""
        has_undone = False
        for owner, attributes in self._namespaces:
            with contextlib.suppress(Exception):  # an array that took a name's place cannot be compared
                if vars(owner) == attributes:
                    continue
            has_undone |= self._undo_in(owner, attributes)
        return has_undone

    def _undo_in(self, owner: ModuleType | type, attributes: dict[str, object]) -> bool:
        """Undo the patches to one module or class, and return whether it had any. Other changes join `attributes`.

        A patch is a function of the user's, or a function that existed before any trial, put in another's place. A
        method that the user's code has added to a class is one too. Libraries patch each other when they are imported,
        and that stays. So does a function in a global that was None.
        """
        has_undone = False
        for name, value in list(vars(owner).items()):
            original = attributes.get(name)
            if value is original:
                continue
            function = _unwrap(value)
            is_users_function = callable(function) and self._is_local(_source_file(function))
            is_known_function = callable(function) and id(value) in self._known_function_ids
            replaces_a_function = callable(getattr(original, "__func__", original))
            if (is_users_function or is_known_function) and replaces_a_function:
                setattr(owner, name, original)
                has_undone = True
            elif is_users_function and name not in attributes and isinstance(owner, type):
                delattr(owner, name)
                has_undone = True
            else:
                attributes[name] = value
        return has_undone


def _is_of_library(owner: ModuleType | type) -> bool:
    """Tell whether a module or a class is installed, or is built into Python."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    if not isinstance(module, ModuleType):
        return False
    return module.__name__ in sys.builtin_module_names or is_installed(vars(module).get("__file__") or "")


def _likely_targets(user_modules: Collection[ModuleType]) -> set[ModuleType]:
    """Return the modules that the user's code is likely to patch."""
    modules = {builtins, *user_modules}
    for user_module in user_modules:
        modules.update(value for value in vars(user_module).values() if isinstance(value, ModuleType))
    modules.update(sys.modules[name] for name in OFTEN_PATCHED if name in sys.modules)
    return modules


def _with_classes(modules: set[ModuleType]) -> list[ModuleType | type]:
    """Return these modules, and those of their classes that can be patched."""
    torch = sys.modules["torch"]
    classes = {torch.Tensor} if torch in modules else set()
    for module in modules - {torch}:  # its hundreds of other classes would cost each trial a millisecond
        classes.update(value for value in list(vars(module).values()) if issubclass(type(value), type))
    mutable_classes = [cls for cls in classes if not cls.__flags__ & IMMUTABLE_TYPE_FLAG]
    return [*(modules - {sys}), *mutable_classes]


def _imported_inside_functions(user_modules: Collection[ModuleType]) -> set[str]:
    """Return the names of the modules that indented import statements in the user's files may load."""
    names = set()
    for module in user_modules:
        source = on_disk(vars(module).get("__file__") or "") or b""
        for package, name in INDENTED_IMPORT.findall(source.decode(errors="replace")):
            names.update([package, f"{package}.{name}"] if package else [name])
    return names


def _unwrap(value: object) -> object:
    """Return the function inside a method or a partial, and any other value as it is."""
    return getattr(value, "__func__", None) or getattr(value, "func", None) or value


def _source_file(function: object) -> str:
    """Return the file that defines a function, or an empty text if it is not written in Python."""
    code = getattr(function, "__code__", None)
    return getattr(code, "co_filename", "")
