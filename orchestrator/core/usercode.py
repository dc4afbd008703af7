"""Loads a function or a class that a spec names as FILE.py:NAME."""

import ast
import functools
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.core.config import nearest
from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest

# A function that was given as an object is kept in such a file, beside the modules that it may import.
PICKLES_IN, PICKLED = "__pycache__", "sweep_function_"


def import_root(path: Path) -> Path:
    """The folder that must be on the import path for this file's packages."""
    folder = path.parent.parent if path.parent.name == PICKLES_IN else path.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def code_root(files: Mapping[str, str], folder: str | None) -> str:
    """The folder from which a trial's local modules are named, given its inputs by key. Empty if it has no code."""
    entry = files.get("script") or min((x for x in files.values() if x.endswith(".py")), default="")
    return _root_of(entry, int(time.monotonic())) if entry.startswith("/") else folder or ""


@functools.lru_cache(maxsize=64)
def _root_of(file: str, _second: int) -> str:
    """Every trial asks, and a long-lived process must still see a new `__init__.py`."""
    return str(import_root(Path(file)))


@functools.cache
def _module(path: Path) -> Any:
    root = import_root(path)
    sys.path[:] = dict.fromkeys([str(root), str(path.parent), *sys.path])
    importlib.invalidate_caches()
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != path.parent and path.parent.name != PICKLES_IN:
        return importlib.import_module(name)
    if name in sys.modules or not name.isidentifier():
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name = f"user_{digest(str(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From the source: cached bytecode goes by size and second, and would miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    module = _module(Path(file))
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise TrialError(f"{file} defines no {name}.{nearest(name, dir(module))}") from None


@functools.cache
def _tree(file: str, _modified: int) -> ast.Module:
    return ast.parse(Path(file).read_bytes(), file)


@functools.cache
def _inspect(file: str, name: str, modified: int, arguments: int | None) -> str | None:
    try:
        tree = _tree(file, modified)
    except (SyntaxError, ValueError) as error:
        return f"{file} is not valid Python: {error}."
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
    if bound.isdisjoint((name.partition(".")[0], "*", "__getattr__")):
        return f"{file} defines no {name}.{nearest(name, bound)}"
    for node in tree.body if arguments else ():
        if isinstance(node, ast.FunctionDef) and node.name == name and not (node.decorator_list or node.args.vararg):
            taken = len(node.args.posonlyargs + node.args.args)
            if taken - len(node.args.defaults) > (arguments or 0):
                return f"{name} in {file} must take (params, trial)."
    return None


def inspect(reference: str, arguments: int | None = None) -> str | None:
    """What is wrong with a reference, as far as reading the file without running it can tell."""
    file, _, name = reference.rpartition(":")
    try:
        return _inspect(file, name, os.stat(file).st_mtime_ns, arguments) if file.endswith(".py") else None
    except (OSError, ValueError):
        return None


def imported_libraries(reference: str) -> set[str]:
    """The top-level packages that the file's import statements name."""
    file = reference.rpartition(":")[0]
    names = set()
    for node in ast.walk(_tree(file, Path(file).stat().st_mtime_ns)) if file.endswith(".py") else ():
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [item.name for item in node.names]
            names |= {module.partition(".")[0] for module in modules}
    return names
