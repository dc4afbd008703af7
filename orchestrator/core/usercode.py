"""Loads a function or a class that a spec names as FILE.py:NAME, and inspects such a file without running it."""

import ast
import functools
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest

# A function that was given as an object is pickled into a file with this prefix, in this folder beside its modules.
PICKLE_FOLDER = "__pycache__"
PICKLE_PREFIX = "sweep_function_"

# A stored trial lists its input files by key. Under these two keys a file is code, in whatever language.
SCRIPT_KEY = "script"  # a program that runs in a process of its own
CODE_KEY = "code"  # further files that the user's code depends on

CONFIG_KEY = "config"  # the file that a script's params are laid over
# A trial's copy of that file lies in this scratch folder, beneath which each real path has a stand-in.
LINKED_FOLDERS = "sweep-linked-folders"

# An export holds the project's files in this folder, and is known by this file beside it.
EXPORTED_CODE = "code"
PROVENANCE = "provenance.json"


def is_exported_code(folder: Path) -> bool:
    """Tell whether a folder is an export's copy of a project. It may lie in that project, and is no part of it."""
    return folder.name == EXPORTED_CODE and os.path.isfile(folder.parent / PROVENANCE)


def import_root(path: Path) -> Path:
    """Return the folder that must be on the import path for this file's packages to be found."""
    folder = path.parent.parent if path.parent.name == PICKLE_FOLDER else path.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def code_root(files: Mapping[str, str], folder: str | None) -> str:
    """Return the folder that the paths of a trial's local modules are relative to, or "" if it has no code.

    `files` gives the location of each input file by the key that names it. The result is the import root of the script,
    or else of the first Python file. If that is no local file, it is `folder`, where the trial's command runs.
    """
    python_files = [location for location in files.values() if location.endswith(".py")]
    entry_file = files.get(SCRIPT_KEY) or min(python_files, default="")
    if not entry_file.startswith("/"):
        return folder or ""
    return _cached_import_root(entry_file, int(time.monotonic()))


@functools.lru_cache(maxsize=64)
def _cached_import_root(file: str, _second: int) -> str:
    """Return a file's import root, cached for as long as the caller passes the same `_second`.

    Every trial asks, but a long-lived process must see a new `__init__.py`.
    """
    return str(import_root(Path(file)))


class EndOfImport(BaseException):
    """Ends the import of the user's file where it is raised. The module keeps all that it has defined by then."""

    def __init__(self) -> None:
        super().__init__()
        self.modules = dict(sys.modules)  # a failed import removes its module from there


def import_module(file: str) -> ModuleType:
    """Import a Python file, unless that has been done, and return its module."""
    return _import_file(Path(file))


def imported_module(file: str) -> ModuleType | None:
    """Return the module of a file that has been imported or is being imported, or else None."""
    return _module_among(sys.modules, file)


def _module_among(modules: Mapping[str, ModuleType], file: str) -> ModuleType | None:
    for name, module in reversed(list(modules.items())):
        if name != "__main__" and type(module) is ModuleType and vars(module).get("__file__") == file:
            return module
    return None


def load(reference: str) -> Any:
    """Import the file of a reference `FILE.py:NAME`, and return the object that it names."""
    file, _, name = reference.rpartition(":")
    return _member(_import_file(Path(file)), file, name)


def load_without_cache(reference: str) -> Any:
    """Do as `load` does, but go only by `sys.modules`, and keep no reference to the module."""
    file, _, name = reference.rpartition(":")
    return _member(_import_file.__wrapped__(Path(file)), file, name)


def _member(module: ModuleType, file: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise TrialError(f"{file} defines no {name}.{did_you_mean(name, dir(module))}") from None


def forget_imported_files() -> None:
    """Have `load` import each file again, once its module has been removed from `sys.modules`."""
    _import_file.cache_clear()


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Return the module of a Python file, also if EndOfImport has cut it short."""
    try:
        return _import_whole_file(path)
    except EndOfImport as end:
        module = _module_among(end.modules, str(path))
        if module is None:
            raise TrialError(f"A package around {path} starts a search when it is imported.") from None
        sys.modules[module.__name__] = module
        return module


def _import_whole_file(path: Path) -> ModuleType:
    """Import a Python file under the name that `import` would give it, and return the module.

    This puts the file's folder and its import root at the front of `sys.path`, and leaves them there.
    """
    root = import_root(path)
    sys.path[:] = dict.fromkeys([str(root), str(path.parent), *sys.path])
    importlib.invalidate_caches()
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    is_in_a_package = root != path.parent and path.parent.name != PICKLE_FOLDER
    if is_in_a_package:
        return importlib.import_module(name)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    if name in sys.modules or not name.isidentifier():  # its natural name is taken, or cannot be a module's
        name = f"user_{digest(str(path))}"
    return _run_as_module(path, name)


def _run_as_module(path: Path, name: str) -> ModuleType:
    """Execute a file's source as a new module of this name, and register that in `sys.modules`.

    Cached bytecode is bypassed. Python checks it only by the file's size and time in seconds, and would miss a quick
    edit.
    """
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        exec(code, module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def find_problem(reference: str, arguments: int | None = None) -> str | None:
    """Say what is wrong with a reference `FILE.py:NAME`, as far as reading the file without running it can tell.

    With `arguments`, a function must be callable with no more than that many. Returns None if nothing is wrong.
    """
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        return None
    try:
        return _problem_in(file, name, os.stat(file).st_mtime_ns, arguments)
    except (OSError, ValueError):  # a file that cannot be read is reported where its path is resolved
        return None


@functools.cache
def _problem_in(file: str, name: str, modified_ns: int, arguments: int | None) -> str | None:
    """Do the checks of `find_problem`. `modified_ns` is part of the cache's key, so an edit is seen."""
    try:
        tree = _parse(file, modified_ns)
    except (SyntaxError, ValueError) as error:
        return f"{file} is not valid Python: {error}."
    defined = _bound_names(tree)
    may_define_anything = "*" in defined or "__getattr__" in defined
    if name.partition(".")[0] not in defined and not may_define_anything:
        return f"{file} defines no {name}.{did_you_mean(name, defined)}"
    if arguments and _required_arguments(tree, name) > arguments:
        return f"{name} in {file} must take (params, trial)."
    return None


@functools.cache
def _parse(file: str, _modified_ns: int) -> ast.Module:
    """Parse a file. Its modification time is part of the cache's key, so an edit is seen."""
    return ast.parse(Path(file).read_bytes(), file)


def _bound_names(tree: ast.Module) -> set[str]:
    """Return every name that a definition, an import or an assignment binds anywhere in the module."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _required_arguments(tree: ast.Module, name: str) -> int:
    """Return how many positional arguments a top-level function needs, or 0 if its source cannot tell."""
    required = 0
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef) or node.name != name:
            continue
        if not node.decorator_list and not node.args.vararg:
            positional = node.args.posonlyargs + node.args.args
            required = max(required, len(positional) - len(node.args.defaults))
    return required


def imported_libraries(reference: str) -> set[str]:
    """Return the top-level packages that the import statements in a reference's file name."""
    file = reference.rpartition(":")[0]
    if not file.endswith(".py"):
        return set()
    modules = []
    for node in ast.walk(_parse(file, os.stat(file).st_mtime_ns)):
        if isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
    return {module.partition(".")[0] for module in modules}
