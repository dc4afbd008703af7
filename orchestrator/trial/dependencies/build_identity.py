"""Tells what a function that builds a shared folder would compute, from its code and the values that it uses."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

from orchestrator.core.fingerprint import IGNORED_MEMBERS, Fingerprinter
from orchestrator.core.values import digest
from orchestrator.trial.overlay import is_installed

PLAIN_TYPES = (type(None), bool, int, float, str, range)
MAX_ITEMS_FOLLOWED = 1000  # of a container. A larger one is hashed as data
NAMESPACE_MODULES = ("argparse", "types")
# Objects from these packages, such as the Trial, do not decide what a build gives.
BYSTANDERS = ("orchestrator", "logging", "_io", "_thread", "threading")
IMPLICIT_METHODS = ("__call__", "__getitem__", "__iter__", "__len__")  # code uses these without naming them
IGNORED_CLASS_MEMBERS = (*IGNORED_MEMBERS, "__annotations__", "__dataclass_fields__", "__dataclass_params__")


class BuildIdentity:
    """Follows a function through the user's other functions and classes, and through the values that they name.

    Of the params, of a module and of an object of the user's, only what the code looks up by name counts. So a build
    that is handed all params is not repeated for each learning rate. Other values count by their content.

    Attributes:
        is_complete: Whether every value could be hashed.
    """

    def __init__(self, build: object, root: str, param_names: Collection[str]) -> None:
        """`root` is the folder of the user's code. Paths count from there, so that a project can be moved."""
        self.is_complete = True
        self._root = root
        self._param_names = param_names
        self._parts: list[str] = []
        self._visited: dict[int, object] = {}
        self._words: set[str] = set()  # the texts and names in all code so far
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
            if callable(value) or isinstance(value, ModuleType | classmethod | property):
                self._visit_code(value)
            else:
                self._visit_data(value)

    def _visit_data(self, value: object) -> None:
        if isinstance(value, Mapping) and any(name in value for name in self._param_names):
            self._namespaces.append(value)
        elif isinstance(value, Mapping) and len(value) <= MAX_ITEMS_FOLLOWED:
            self._visit([item for pair in value.items() for item in pair])
        elif isinstance(value, list | tuple | set | frozenset) and len(value) <= MAX_ITEMS_FOLLOWED:
            self._visit_items(value)
        elif _is_users(type(value)) or type(value).__module__ in NAMESPACE_MODULES or dataclasses.is_dataclass(value):
            self._visit_instance(value)
        elif type(value).__module__.partition(".")[0] not in BYSTANDERS:
            self._hash_content(value)

    def _visit_items(self, items: Collection[object]) -> None:
        for item in items if isinstance(items, list | tuple) else sorted(items, key=repr):
            self._visit(item)

    def _hash_content(self, value: object) -> None:
        try:
            self._parts.append(Fingerprinter().fingerprint(value))
        except Exception:  # whatever its own way of pickling raises
            self.is_complete = False

    def _visit_instance(self, instance: object) -> None:
        """Let the attributes and the methods of an object count as far as they are named."""
        classes = [cls for cls in type(instance).__mro__ if _is_users(cls)]
        slots = [name for cls in classes for name in vars(cls).get("__slots__", ()) if hasattr(instance, name)]
        attributes = {name: getattr(instance, name) for name in slots} | getattr(instance, "__dict__", {})
        self._namespaces += [attributes, *map(vars, classes)]
        self._words.update(IMPLICIT_METHODS)

    def _visit_code(self, value: object) -> None:
        """Follow a function, a class or a module if it is the user's, and else take only its name."""
        if isinstance(value, functools.partial):
            self._visit([value.func, value.args, sorted(value.keywords.items())])
        elif isinstance(value, MethodType):
            self._visit([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif _is_users(value):
            self._visit_users(value)
        elif not isinstance(value, ModuleType) and hasattr(value, "__wrapped__"):  # past a library's decorator
            self._visit(value.__wrapped__)
        elif inspect.isroutine(value) or isinstance(value, type | ModuleType):
            self._parts.append(str(getattr(value, "__qualname__", value.__name__)))
        else:  # an object that can be called, such as a model or a tokenizer
            self._visit_data(value)

    def _visit_users(self, value: object) -> None:
        if isinstance(value, ModuleType):
            self._namespaces.append(vars(value))
        elif isinstance(value, type):
            members = [member for name, member in sorted(vars(value).items()) if name not in IGNORED_CLASS_MEMBERS]
            self._visit([value.__name__, value.__bases__, members])
        elif isinstance(value, FunctionType):
            self._parts.append(Fingerprinter().fingerprint(value.__code__))
            names = list(_words_in(value.__code__))
            self._words.update(names, _argument_names(value.__code__))
            used_globals = [value.__globals__[name] for name in names if name in value.__globals__]
            keyword_defaults = sorted((value.__kwdefaults__ or {}).items())
            self._visit([value.__defaults__, keyword_defaults, list(_closure_values(value)), used_globals])

    def _visit_named_entries(self) -> None:
        """Follow the entries of all namespaces whose names the code spells out, until no new code turns up."""
        followed: set[tuple[int, str]] = set()
        while True:
            entries = [
                (index, word, namespace[word])
                for index, namespace in enumerate(self._namespaces)
                for word in sorted(self._words)
                if word in namespace and (index, word) not in followed
            ]
            if not entries:
                return
            for index, word, value in entries:
                followed.add((index, word))
                self._visit([word, value])


def _is_users(value: object) -> bool:
    """Tell whether a value is a function, a class or a module from a file that is not installed."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
    elif isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or "<frozen>"
        if value.__module__ == "__main__":  # it was sent from a notebook, and this process has another __main__
            return True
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
        elif isinstance(constant, tuple):
            yield from (item for item in constant if isinstance(item, str))


def _argument_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of a function's arguments, which `**params` may fill."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _closure_values(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
