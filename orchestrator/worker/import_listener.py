"""Hears of each import within a block, also of a module that is loaded already, for which Python asks no finder."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

Importer = Callable[..., ModuleType]
Listener = Callable[[list[str]], object]  # is given the full names of all that may be modules in one import


@contextlib.contextmanager
def listening_to_imports(listener: Listener) -> Iterator[None]:
    """Call the listener after each `import` statement and each `importlib.import_module` in the block."""
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    real_import = builtins.__import__
    real_import_module = bootstrap._gcd_import
    statement_hook = functools.partial(_import_statement, real_import, listener)
    builtins.__import__ = statement_hook
    bootstrap._gcd_import = functools.partial(_import_module, real_import_module, listener)
    try:
        yield
    finally:
        bootstrap._gcd_import = real_import_module
        if builtins.__import__ is statement_hook:  # the block may have wrapped it in turn
            builtins.__import__ = real_import


def _import_statement(
    real_import: Importer,
    listener: Listener,
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """Stand in for `__import__`."""
    module = real_import(name, globals, locals, fromlist, level)
    full_name = getattr(module, "__name__", name) if level else name
    attributes = getattr(module, "__all__", ()) if fromlist == ("*",) else fromlist
    listener([full_name, *(f"{full_name}.{attribute}" for attribute in attributes or ())])
    return module


def _import_module(
    real_import: Importer, listener: Listener, name: str, package: str | None = None, level: int = 0
) -> ModuleType:
    """Stand in for the function behind `importlib.import_module`."""
    module = real_import(name, package, level)
    listener([getattr(module, "__name__", name) if level else name])
    return module
