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
        self._put_aside = take_out_modules(own_modules, is_trials_file)
        self.files = set(map(module_file, self._put_aside.values()))
        self._is_evaluations_file = is_evaluations_file
        self._earlier_modules = frozenset(sys.modules)  # whatever is loaded by now is not the evaluation's
        self._patches: list[MonkeyPatches] = []

    def watch_for_patches(self) -> None:
        """Remember what the evaluation is likely to patch. Call this before its import, and again after it."""
        modules = _users_modules(self._earlier_modules, self._is_evaluations_file)
        self._patches.append(MonkeyPatches(list(modules.values()), self._is_evaluations_file))

    def put_back(self) -> "Definitions":
        """Undo the evaluation's patches, and give the trials their modules again. Return what it had defined."""
        while self._patches:
            self._patches.pop().undo()
        unloaded = take_out_modules(self._earlier_modules, self._is_evaluations_file)
        self.files.update(map(module_file, unloaded.values()))
        sys.modules.update(self._put_aside)
        return Definitions(unloaded)


def take_out_modules(spared_names: frozenset[str], is_users_file: FileTest) -> dict[str, ModuleType]:
    """Remove the user's modules from `sys.modules`, apart from those with these names, and return them."""
    modules = _users_modules(spared_names, is_users_file)
    for name in modules:
        del sys.modules[name]
    return modules


def _users_modules(spared_names: frozenset[str], is_users_file: FileTest) -> dict[str, ModuleType]:
    modules = dict(sys.modules)
    return {name: modules[name] for name in modules.keys() - spared_names if _is_users(modules[name], is_users_file)}


def _is_users(module: object, is_users_file: FileTest) -> bool:
    file = module_file(module)
    if file:
        return file.endswith(".py") and is_users_file(file)
    # A package without `__init__.py` has only folders. Going through its `__path__` would search for them again.
    folders = getattr((attributes_of(module) or {}).get("__path__"), "_path", None)
    return isinstance(folders, list) and any(is_users_file(f"{folder}/any.py") for folder in folders)


class Definitions:
    """The classes and the functions of some unloaded modules. It does not keep them alive."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._references = [weakref.ref(item) for module in modules.values() for item in definitions_in(module)]

    def find_survivor(self) -> str | None:
        """Describe one that is still in use, as by a library that it was registered with, or return None."""
        return find_survivor(self._references)
