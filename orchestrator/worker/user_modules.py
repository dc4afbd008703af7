"""Follows the user's modules on a warm worker, and unloads those that the next trial must import anew."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import NamedTuple

from orchestrator.trial.overlay import Overlay
from orchestrator.worker.module_globals import GlobalsWatcher, module_file
from orchestrator.worker.monkey_patches import MonkeyPatches
from orchestrator.worker.process_state import current_settings


class _ImportConditions(NamedTuple):
    """What a module may look at while it is imported, and a trial may have changed before then."""

    environment: dict[str, str]
    argv: list[str]
    search_path: list[str]
    folder: str
    files_written: int


class UserModules:
    """The user's modules in this process. Make this once the user's file has been imported. It hooks all later imports.

    A module that a trial imports normally stays loaded. But all of the user's modules that the trial imported are
    unloaded in two cases. One is that the trial had changed something before an import, such as an environment
    variable, so that the module might come out differently for the next trial. The other is that an import changed a
    setting of the process, which is reset after the trial and would not be set again.

    Attributes:
        unloaded_files: The files of all modules that have ever been unloaded.
    """

    def __init__(self, overlay: Overlay) -> None:
        """Begin to watch the user's modules that are already loaded, and hook all later imports of source files.

        The hook replaces `SourceFileLoader.exec_module` for the rest of the process's life.
        """
        self.unloaded_files: set[str] = set()
        self._overlay = overlay
        self._imported_by_trial: list[ModuleType] = []
        self._is_importing = False  # whether one of the user's modules is being imported right now
        self._must_unload = False  # whether `reset` has to unload all of `_imported_by_trial`
        self._unloaded_definitions: list[weakref.ref[type | FunctionType]] = []
        loaded = [module for module in list(sys.modules.values()) if self._is_users_source(module)]
        self._globals = GlobalsWatcher()
        self._globals.watch(loaded)
        self._patches = MonkeyPatches(loaded, overlay.is_local)
        self._real_exec_module = SourceFileLoader.exec_module
        # Unlike a bound method, a lambda on the class is passed the loader that it is called on.
        SourceFileLoader.exec_module = lambda loader, module: self._exec_module(loader, module)  # type: ignore[method-assign,assignment,arg-type]
        self.begin_trial({})  # gives the hook conditions to compare with until the first trial begins

    def _is_users_source(self, module: object) -> bool:
        file = module_file(module)
        return file.endswith(".py") and self._overlay.is_local(file)

    def begin_trial(self, environment: dict[str, str]) -> None:
        """Note the conditions under which a trial begins. `environment` holds the variables that it is given."""
        self._initial_conditions = self._conditions(environment)

    def _conditions(self, environment: dict[str, str]) -> _ImportConditions:
        """Return the present conditions, with these environment variables."""
        return _ImportConditions(
            environment=environment,
            argv=list(sys.argv),
            search_path=list(sys.path),
            folder=os.getcwd(),
            files_written=self._overlay.writes,
        )

    def _exec_module(self, loader: SourceFileLoader, module: ModuleType) -> None:
        """Run a module that is being imported. If it is the user's, note whether it must be unloaded later."""
        is_users = self._overlay.is_local(module_file(module))
        if is_users:
            self._imported_by_trial.append(module)
        if not is_users or self._is_importing:  # the outermost of the user's imports checks for those within it
            self._real_exec_module(loader, module)
            return
        if self._conditions(dict(os.environ)) != self._initial_conditions or self.changed_globals():
            self._must_unload = True
        index_of_module = len(self._imported_by_trial) - 1
        settings_before = current_settings()
        self._is_importing = True
        try:
            self._real_exec_module(loader, module)
        finally:
            self._is_importing = False
            if current_settings() != settings_before:
                self._must_unload = True
        self._globals.watch(self._imported_by_trial[index_of_module:])

    @contextlib.contextmanager
    def outliving_trial(self) -> Iterator[None]:
        """Keep the modules that the block imports, since an object that outlives the trial needs its classes."""
        imported_before = len(self._imported_by_trial)
        had_to_unload = self._must_unload
        yield
        del self._imported_by_trial[imported_before:]
        self._must_unload = had_to_unload

    def changed_globals(self) -> list[str]:
        """Describe the globals that trials have changed. They outlive a trial by design, so this serves a warning."""
        return self._globals.changed()

    def reset(self) -> list[str]:
        """Undo the trial's monkey patches, and unload the modules that must be imported anew. Return their files."""
        self._patches.undo()
        to_unload = self._imported_by_trial if self._must_unload else []
        self._imported_by_trial = []
        self._must_unload = False
        if not to_unload:
            return []
        for module in to_unload:
            _unload(module)
            self._unloaded_definitions += [weakref.ref(definition) for definition in _definitions(module)]
        self._globals.forget(to_unload)
        files = [module_file(module) for module in to_unload]
        self.unloaded_files.update(files)
        return files

    def find_survivor(self) -> str | None:
        """Describe a class or a function of an unloaded module that is still in use, or return None.

        The next import defines it a second time, so old objects would fail `isinstance` checks and pickling. Only a
        new process avoids that. Each unloaded definition is checked once: a second call returns None.
        """
        if not self._unloaded_definitions:
            return None
        gc.collect()
        references = self._unloaded_definitions
        self._unloaded_definitions = []
        for reference in references:
            survivor = reference()
            if survivor is not None:
                return f"{survivor.__module__}.{survivor.__name__} in use"
        return None


def _unload(module: ModuleType) -> None:
    """Remove a module from `sys.modules` and from its package, unless another has taken its name."""
    name = module.__name__
    if sys.modules.get(name) is not module:
        return
    package_name, _, attribute = name.rpartition(".")
    package_attributes = getattr(sys.modules.get(package_name), "__dict__", {})
    package_attributes.pop(attribute, None)
    del sys.modules[name]


def _definitions(module: ModuleType) -> list[type | FunctionType]:
    """Return the classes and the functions that a module defines itself."""
    return [
        value
        for value in vars(module).values()
        if issubclass(type(value), type | FunctionType) and value.__module__ == module.__name__
    ]
