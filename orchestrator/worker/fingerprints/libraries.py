"""Tells which objects belong to installed libraries, and so outlast a new import of the user's code."""

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType

from orchestrator.worker.fingerprints.arrays import attributes_of


def module_file(module: object) -> str:
    """Return the path of a module's file, or an empty text. This does not trigger a lazy module's `__getattr__`."""
    file = (attributes_of(module) or {}).get("__file__")
    return file if isinstance(file, str) else ""


def is_importable(definition: type | FunctionType) -> bool:
    """Tell whether a class or a function is what its module and its name lead to."""
    found: object = sys.modules.get(str(definition.__module__))
    for name in definition.__qualname__.split("."):
        attributes = vars(found) if issubclass(type(found), type) else attributes_of(found)
        found = (attributes or {}).get(name)
    if type(found) in (classmethod, staticmethod):
        found = found.__func__  # type: ignore[attr-defined]
    return found is definition


class LibraryGlobals:
    """An index of the objects that are globals of installed modules, such as `os.environ` or NumPy's own generator."""

    def __init__(self, is_users_file: Callable[[str], bool]) -> None:
        """The modules that are loaded by now are the worker's own, and count as installed wherever they lie."""
        self.is_users_file = is_users_file
        self._worker_modules = {id(module): module for module in list(sys.modules.values())}
        self._indexed_names = {"builtins", "__main__"}  # programs put their own objects into these two
        self._module_count = 0
        self._namespace_by_value_id: dict[int, dict[str, object]] = {}

    def is_users_module(self, module: ModuleType) -> bool:
        """Tell whether a module was made from a source file of the user's."""
        file = module_file(module)
        return id(module) not in self._worker_modules and file.endswith(".py") and self.is_users_file(file)

    def __contains__(self, value: object) -> bool:
        if len(sys.modules) != self._module_count:
            self._index_new_modules()
        namespace = self._namespace_by_value_id.get(id(value))
        # The global may have been replaced since, and its id given to another object.
        return namespace is not None and id(value) in map(id, list(namespace.values()))

    def _index_new_modules(self) -> None:
        modules = dict(sys.modules)
        for name in modules.keys() - self._indexed_names:
            namespace = attributes_of(modules[name])
            if isinstance(namespace, dict) and not self.is_users_module(modules[name]):
                self._namespace_by_value_id.update(dict.fromkeys(map(id, list(namespace.values())), namespace))
        self._indexed_names.update(modules)
        self._module_count = len(modules)
