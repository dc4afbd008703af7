"""Keeps the modules of an evaluation's function apart from those of the trials in the same process.

The trials' modules are put aside while it runs, and are not imported again for that. The evaluation imports its own
modules anew each time, so theirs may have the same names, and neither side sees the other's globals.
"""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType

from orchestrator.worker.fingerprints.arrays import attributes_of
from orchestrator.worker.fingerprints.libraries import module_file
from orchestrator.worker.monkey_patches import MonkeyPatches
from orchestrator.worker.user_modules import definitions_in, find_survivor

FileTest = Callable[[str], bool]


class ModuleSwap:
    """Takes the user's modules out of `sys.modules` for one evaluation, and puts them back in place of its own.

    Attributes:
        files: Those of the modules that have been put aside or unloaded.
    """

    def __init__(self, own_modules: frozenset[str], is_trials_file: FileTest, is_evaluations_file: FileTest) -> None:
        """Put the trials' modules aside. `own_modules` names those that the worker had before any user's code."""
        self.files: set[str] = set()
        self._own_modules = own_modules
        self._is_users_file = is_trials_file
        self._put_aside = self._take_out()
        self._is_users_file = is_evaluations_file
        self._own_modules = frozenset(sys.modules)  # whatever is loaded by now is not the evaluation's
        self._patches: list[MonkeyPatches] = []

    def _users_modules(self) -> dict[str, ModuleType]:
        modules = dict(sys.modules)
        return {name: modules[name] for name in modules.keys() - self._own_modules if self._is_users(modules[name])}

    def _is_users(self, module: object) -> bool:
        file = module_file(module)
        if file:
            return file.endswith(".py") and self._is_users_file(file)
        # A package without `__init__.py` has only folders. Going through its `__path__` would search for them again.
        folders = getattr((attributes_of(module) or {}).get("__path__"), "_path", None)
        return isinstance(folders, list) and any(self._is_users_file(f"{folder}/any.py") for folder in folders)

    def _take_out(self) -> dict[str, ModuleType]:
        modules = self._users_modules()
        for name in modules:
            del sys.modules[name]
        self.files.update(map(module_file, modules.values()))
        return modules

    def watch_for_patches(self) -> None:
        """Remember what the evaluation is likely to patch. Call this before its import, and again after it."""
        self._patches.append(MonkeyPatches(list(self._users_modules().values()), self._is_users_file))

    def put_back(self) -> "Definitions":
        """Undo the evaluation's patches, and give the trials their modules again. Return what it had defined."""
        while self._patches:
            self._patches.pop().undo()
        unloaded = self._take_out()
        sys.modules.update(self._put_aside)
        return Definitions(unloaded)


class Definitions:
    """The classes and the functions of some unloaded modules. It does not keep them alive."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._references = [weakref.ref(item) for module in modules.values() for item in definitions_in(module)]

    def find_survivor(self) -> str | None:
        """Describe one that is still in use, as by a library that it was registered with, or return None."""
        return find_survivor(self._references)
