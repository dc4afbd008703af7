"""Lets each trial find the user's modules, and the values that they have cached, as a new worker would have them."""

import contextlib
import enum
import gc
import sys
import typing
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType

from orchestrator.core import usercode
from orchestrator.trial.overlay import Overlay
from orchestrator.trial.ranks import END, Ranks
from orchestrator.trial.reads import Collected, Reads
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker.fingerprints.fingerprint import Fingerprint
from orchestrator.worker.fingerprints.libraries import LibraryGlobals, module_file
from orchestrator.worker.function_caches import DURING_IMPORT, FunctionCaches
from orchestrator.worker.late_imports import LateImports, unload
from orchestrator.worker.monkey_patches import MonkeyPatches

NOTEBOOK_MODULE = "__main__"  # what a function that was pickled, and its classes, give as their module


class Renewal(enum.IntFlag):
    """What a worker must let go of after a trial.

    The ranks of a group all act on the union of theirs, since an import or a build may hold collective calls.
    """

    NOTHING = 0
    IDLE_VALUES = enum.auto()  # what `trial.cached` holds and recent trials have not used
    CHANGED_VALUES = enum.auto()  # what `trial.cached` or a function's cache holds and the trial has changed
    UNREPEATABLE_IMPORTS = enum.auto()  # the modules that trials imported, except within `trial.cached`
    LATE_IMPORTS = enum.auto()  # all modules that trials imported
    ALL_MODULES = enum.auto()


class UserModules:
    """The user's modules in this process. Make this before the user's file is imported.

    Attributes:
        is_imported: The user's file is loaded, and as its import left it.
        unloaded_files: The files of all modules that have ever been unloaded.
    """

    def __init__(
        self,
        overlay: Overlay,
        reads: Reads,
        worker_cache: WorkerCache,
        ranks: Ranks,
        is_users_file: Callable[[str], bool],
    ) -> None:
        self.is_imported = False
        self.unloaded_files: set[str] = set()
        self._overlay = overlay
        self._reads = reads
        self._worker_cache = worker_cache
        self._ranks = ranks
        self._libraries = LibraryGlobals(is_users_file)
        self._late_imports = LateImports(
            overlay,
            reads,
            self._libraries,
            globals_have_changed=self._globals_have_changed,
            forget_users_of=self._forget_users_of,
        )
        count_collectives = ranks.collectives if ranks.size > 1 else int
        self._function_caches = FunctionCaches(reads, self._libraries, self._late_imports, count_collectives)
        self._trial_number = 0
        self._import_reads: Collected | None = None
        self._fingerprint: Fingerprint | None = None
        self._patches: MonkeyPatches | None = None
        worker_cache.take_fingerprint = lambda *objects: Fingerprint(objects, self._libraries)
        worker_cache.require_modules = self._late_imports.bring_back

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Take what the block imports as the modules that each trial begins with."""
        self._late_imports.is_following = False
        self._function_caches.trial_number = DURING_IMPORT
        with self._reads.collecting() as seen, self._late_imports.noticing_imports():
            yield
        self._import_reads = seen
        modules = list(self._loaded_modules().values())
        self._fingerprint = Fingerprint(modules, self._libraries)
        self._patches = MonkeyPatches(modules, self._overlay.is_local)
        self._late_imports.is_following = True
        self.is_imported = True

    def _loaded_modules(self) -> dict[str, ModuleType]:
        return {name: module for name, module in dict(sys.modules).items() if self._libraries.is_users_module(module)}

    def begin_trial(self, environment: dict[str, str]) -> None:
        """Credit the trial with what the import has read. `environment` holds the variables that the trial is given."""
        if self._import_reads:
            self._reads.replay(self._import_reads)
        self._late_imports.begin_trial(environment)
        self._trial_number += 1
        self._function_caches.trial_number = self._trial_number
        self._function_caches.unreusable_names = []

    def outliving_trial(self) -> contextlib.AbstractContextManager[None]:
        """Keep the modules that the block imports, since an object that outlives the trial needs its classes."""
        return self._late_imports.outliving_trial()

    def stepping_aside(self) -> contextlib.AbstractContextManager[None]:
        """Leave the block's imports alone, since they are an evaluation's."""
        return self._late_imports.suspended()

    def has_patched_libraries(self) -> bool:
        """Tell whether the import of the user's file has put a function of its own into a library."""
        return self._patches is not None and self._patches.has_patched_libraries()

    def _globals_have_changed(self) -> bool:
        return self._fingerprint is None or self._fingerprint.has_changed()

    def end_trial(self) -> Renewal:
        """Undo the trial's monkey patches, park the modules that it imported, and return what has to be renewed."""
        late_imports = self._late_imports
        has_undone_patches = self._patches.undo() if self._patches else False
        late_imports.park()
        renewal = Renewal.NOTHING
        if self._function_caches.drop_changed() or self._globals_have_changed():
            renewal |= Renewal.ALL_MODULES
        elif late_imports.have_changed():
            renewal |= Renewal.LATE_IMPORTS
        if late_imports.are_unrepeatable or (has_undone_patches and late_imports.has_run_module):
            renewal |= Renewal.UNREPEATABLE_IMPORTS
        self._worker_cache.drop_changed()
        if self._worker_cache.dropped_keys or self._function_caches.unreusable_names:
            renewal |= Renewal.CHANGED_VALUES
        return renewal

    def are_libraries_unpatched(self) -> bool:
        """Tell whether `end_trial` has undone all monkey patches, also in libraries that the trial imported first."""
        return self._patches.watch_new_libraries() if self._patches else True

    def renew(self, renewal: Renewal) -> str | None:
        """Let go of modules and values, together with the other ranks.

        Describe a class or a function of an unloaded module that is still in use, or return None. The next import
        defines it a second time, so old objects would fail `isinstance` checks and pickling. Only a new process avoids
        that.
        """
        definitions = self._unload(renewal)
        self._drop_values_alike()
        return find_survivor(definitions)

    def _unload(self, renewal: Renewal) -> list[weakref.ref[type | FunctionType]]:
        """Unload the modules that must be imported anew, and return references to their classes and functions."""
        modules: list[ModuleType] = []
        if renewal & (Renewal.UNREPEATABLE_IMPORTS | Renewal.LATE_IMPORTS | Renewal.ALL_MODULES):
            modules += self._late_imports.give_up(also_kept=renewal >= Renewal.LATE_IMPORTS)
        names = {module.__name__ for module in modules}
        definitions = [definition for module in modules for definition in definitions_in(module)]
        if Renewal.ALL_MODULES in renewal:
            loaded = self._loaded_modules()
            for name in sorted(loaded, reverse=True):  # a module comes before its package
                unload(name)
                definitions += definitions_in(loaded[name])
            definitions += self._fingerprint.classes_of(NOTEBOOK_MODULE) if self._fingerprint else []
            modules += loaded.values()
            names |= {*loaded, NOTEBOOK_MODULE}
            usercode.forget_imported_files()
            self.is_imported = False
            self._fingerprint = None
            self._patches = None
        self.unloaded_files.update(module_file(module) for module in modules)
        self._forget_users_of(names)
        return [weakref.ref(definition) for definition in definitions]

    def _forget_users_of(self, module_names: set[str]) -> None:
        self._function_caches.drop_users_of(module_names)
        self._worker_cache.drop_users_of(module_names)

    def _drop_values_alike(self) -> None:
        """Drop all values of a kind if the ranks have not dropped the same ones, so that they build the same again."""
        digests = [_digest(self._function_caches.unreusable_names), _digest(self._worker_cache.dropped_keys)]
        rows = self._ranks.gather(END, digests)
        if len({row[1] for row in rows}) > 1:
            self._function_caches.drop_all()
        if len({row[2] for row in rows}) > 1:
            self._worker_cache.drop_all()


def _digest(texts: Iterable[str]) -> int:
    return zlib.crc32(repr(sorted(texts)).encode())


def definitions_in(module: ModuleType) -> list[type | FunctionType]:
    """Return the classes and the functions that a module defines itself."""
    return [
        value
        for value in vars(module).values()
        if issubclass(type(value), type | FunctionType) and value.__module__ == module.__name__
    ]


def find_survivor(definitions: list[weakref.ref[type | FunctionType]]) -> str | None:
    """Collect garbage, and describe one of these classes and functions that is still alive, or return None."""
    if not definitions:
        return None
    for clear_cache in getattr(typing, "_cleanups", ()):  # those remember each class in an `Optional[...]` or the like
        clear_cache()
    gc.collect()
    if any(reference() is not None for reference in definitions):
        # Some may have been frozen with the libraries. This walks all of those too, so it is not done at once.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
    for reference in definitions:
        survivor = reference()
        if survivor is not None:
            return f"{survivor.__module__}.{survivor.__name__} in use"
    return None
