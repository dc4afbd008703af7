"""Tells what a function that builds a shared folder would compute, from its code and the values that it uses."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

from orchestrator.core.fingerprint import IGNORED_MEMBERS, Fingerprinter
from orchestrator.core.values import digest
from orchestrator.trial.overlay import is_installed

PLAIN_TYPES = (type(None), bool, int, float, str, bytes, range)
MAX_PLAIN_ITEMS = 1000


class BuildIdentity:
    """Follows a function through the user's other functions and classes, and through the values that they name.

    Attributes:
        is_complete: Whether all that it uses could be followed. An array or a model cannot.
    """

    def __init__(self, build: object, root: str) -> None:
        """`root` is the folder of the user's code. Paths count from there, so that a project can be moved."""
        self.is_complete = True
        self._root = root
        self._parts: list[str] = []
        self._visited: dict[int, object] = {}
        self._words: set[str] = set()  # the texts and attribute names in all code so far
        self._namespaces: list[Mapping[str, object]] = []
        self._visit(build)
        self._visit_named_entries()

    @property
    def digest(self) -> str:
        """A digest that does not change with comments, line numbers, or code that the function never reaches."""
        return digest(self._parts)

    def _visit(self, value: object) -> None:
        if type(value) in PLAIN_TYPES or isinstance(value, os.PathLike):
            self._parts.append(ascii(value).replace(self._root, "."))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._visit_object(value)

    def _visit_object(self, value: object) -> None:
        if isinstance(value, list | tuple | set | frozenset) and len(value) <= MAX_PLAIN_ITEMS:
            for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
                self._visit(item)
        elif isinstance(value, dict):
            self._namespaces.append(value)
        elif isinstance(value, functools.partial):
            self._visit([value.func, value.args, sorted(value.keywords.items())])
        elif isinstance(value, MethodType):
            self._visit([value.__func__, value.__self__])
        elif _is_users(value):
            self._visit_users(value)
        elif isinstance(value, ModuleType):
            self._parts.append(value.__name__)
        elif hasattr(value, "__wrapped__"):  # a library's decorator
            self._visit(value.__wrapped__)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif callable(value) and hasattr(value, "__qualname__"):
            self._parts.append(str(value.__qualname__))
        elif not type(value).__module__.startswith(("orchestrator.", "logging")):  # such as the Trial
            self.is_complete = False

    def _visit_users(self, value: object) -> None:
        """Follow a function, a class or a module of the user's."""
        if isinstance(value, ModuleType):
            self._namespaces.append(vars(value))
        elif isinstance(value, type):
            members = [member for name, member in sorted(vars(value).items()) if name not in IGNORED_MEMBERS]
            self._visit([value.__name__, value.__bases__, members])
        elif isinstance(value, FunctionType):
            self._parts.append(Fingerprinter().fingerprint(value.__code__))
            names = list(_words_in(value.__code__))
            self._words.update(names)
            used_globals = [value.__globals__[name] for name in names if name in value.__globals__]
            keyword_defaults = sorted((value.__kwdefaults__ or {}).items())
            self._visit([value.__defaults__, keyword_defaults, list(_closure_values(value)), used_globals])

    def _visit_named_entries(self) -> None:
        """Follow those entries of dicts and modules whose names the code spells out.

        So a build that is given all params depends only on those that it looks up. The rest of a dict cannot be told
        from what the build does not use.
        """
        followed: set[tuple[int, str]] = set()
        while True:
            entries = [
                (id(namespace), word, namespace[word])
                for namespace in list(self._namespaces)
                for word in sorted(self._words)
                if word in namespace and (id(namespace), word) not in followed
            ]
            if not entries:
                break
            for address, word, value in entries:
                followed.add((address, word))
                self._visit([word, value])
        if any("__spec__" not in namespace and namespace.keys() - self._words for namespace in self._namespaces):
            self.is_complete = False


def _is_users(value: object) -> bool:
    """Tell whether a value is a function, a class or a module from a file that is not installed."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
    elif isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or "<frozen>"
    elif isinstance(value, ModuleType):
        file = vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), "<frozen>")
    else:
        return False
    return not file.startswith("<frozen") and not is_installed(os.path.realpath(file))


def _words_in(code: CodeType) -> Iterator[str]:
    """Yield the names and the texts in some code, and in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


def _closure_values(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
