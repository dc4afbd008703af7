"""Undoes the monkey patches that a trial has made to modules and classes."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import NamedTuple

OFTEN_PATCHED = ("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim", "random", "time")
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
        owners = _likely_targets(user_modules)
        self._namespaces = [_Namespace(owner=owner, attributes=dict(vars(owner))) for owner in owners]
        self._known_function_ids = {
            id(value) for namespace in self._namespaces for value in namespace.attributes.values() if callable(value)
        }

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


def _likely_targets(user_modules: Collection[ModuleType]) -> list[ModuleType | type]:
    """Return the modules and the classes that the user's code is likely to patch."""
    torch = sys.modules["torch"]
    modules = {builtins, *user_modules}
    for user_module in user_modules:
        modules.update(value for value in vars(user_module).values() if isinstance(value, ModuleType))
    modules.update(sys.modules[name] for name in OFTEN_PATCHED if name in sys.modules)
    classes = {torch.Tensor}
    for module in modules - {torch}:  # its hundreds of other classes would cost each trial a millisecond
        classes.update(value for value in list(vars(module).values()) if issubclass(type(value), type))
    mutable_classes = [cls for cls in classes if not cls.__flags__ & IMMUTABLE_TYPE_FLAG]
    return [*(modules - {sys}), *mutable_classes]


def _unwrap(value: object) -> object:
    """Return the function inside a method or a partial, and any other value as it is."""
    return getattr(value, "__func__", None) or getattr(value, "func", None) or value


def _source_file(function: object) -> str:
    """Return the file that defines a function, or an empty text if it is not written in Python."""
    code = getattr(function, "__code__", None)
    return getattr(code, "co_filename", "")
