"""Follows the user's modules that a trial imports, as opposed to those that the import of the user's file brings.

Such a late module is parked between trials: it is taken out of `sys.modules`, but kept. A trial that imports it gets it
back without running it again, and is credited with what its import read. So each trial is known to depend on exactly
the modules that it would have run on a new worker.
"""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from orchestrator.trial.overlay import Overlay
from orchestrator.trial.randomness import RandomState
from orchestrator.trial.reads import Collected, Reads
from orchestrator.worker.fingerprints.fingerprint import Fingerprint
from orchestrator.worker.fingerprints.libraries import LibraryGlobals
from orchestrator.worker.import_listener import listening_to_imports
from orchestrator.worker.process_state import current_settings


class _ImportConditions(NamedTuple):
    """What a module may look at while it is imported, and a trial may have changed before then."""

    environment: dict[str, str]
    argv: list[str]
    search_path: list[str]
    folder: str
    files_written: int


@dataclass(kw_only=True)
class _LateModule:
    """A module that a trial has imported.

    Attributes:
        reads: What its import read.
        imports: The names of the late modules that its import asked for, whether or not those were loaded already.
        fingerprint: Its state after the import. The modules that one import brought have the same fingerprint.
        is_kept: A build of `trial.cached` imported it, so it stays whatever the conditions of its import were.
        was_attribute: Its package had it as an attribute when it was parked.
    """

    module: ModuleType
    reads: Collected
    is_kept: bool
    imports: set[str] = field(default_factory=set)
    fingerprint: Fingerprint | None = None
    was_attribute: bool = False


class LateImports:
    """The late modules of this process. Making one hooks the import system for the rest of the process's life.

    Attributes:
        is_following: Whether imports count as late. They do not while the user's file is being imported.
        are_unrepeatable: An import of this trial would not come out the same for the next one. Either the trial had
            changed something before it, or the import changed a setting, which is reset and would not be set again.
        has_run_module: This trial has run a module, and not only got parked ones back.
        open_blocks: How many `noticing_imports` blocks are open.
    """

    def __init__(
        self,
        overlay: Overlay,
        reads: Reads,
        libraries: LibraryGlobals,
        *,
        globals_have_changed: Callable[[], bool],
        forget_users_of: Callable[[set[str]], object],
    ) -> None:
        """`forget_users_of` drops the cached values that need any of the named modules."""
        self.is_following = False
        self.are_unrepeatable = False
        self.has_run_module = False
        self.open_blocks = 0
        self._overlay = overlay
        self._reads = reads
        self._libraries = libraries
        self._globals_have_changed = globals_have_changed
        self._forget_users_of = forget_users_of
        self._modules: dict[str, _LateModule] = {}
        self._parked: set[str] = set()
        self._discarded: list[ModuleType] = []  # parked ones that this trial could not be given
        self._running: list[_LateModule] = []  # those whose import is under way, outermost first
        self._is_keeping = False
        self._is_suspended = False
        self._initial_conditions = self._conditions({})
        self._real_exec_module = SourceFileLoader.exec_module
        # Unlike a bound method, a lambda on the class is passed the loader that it is called on.
        SourceFileLoader.exec_module = lambda loader, module: self._exec_module(loader, module)  # type: ignore[method-assign,assignment,arg-type]
        sys.meta_path.insert(0, self)

    def begin_trial(self, environment: dict[str, str]) -> None:
        """Note the conditions under which a trial begins. `environment` holds the variables that it is given."""
        self._initial_conditions = self._conditions(environment)
        self.are_unrepeatable = False
        self.has_run_module = False

    def _conditions(self, environment: dict[str, str]) -> _ImportConditions:
        return _ImportConditions(
            environment=environment,
            argv=list(sys.argv),
            search_path=list(sys.path),
            folder=os.getcwd(),
            files_written=self._overlay.writes,
        )

    def _check_conditions(self) -> None:
        """Set `are_unrepeatable` if the trial has changed anything that an import could look at."""
        if self._running or self.are_unrepeatable:  # the outermost import checks for those within it
            return
        conditions_differ = self._conditions(dict(os.environ)) != self._initial_conditions
        self.are_unrepeatable = conditions_differ or self._globals_have_changed() or self.have_changed()

    def have_changed(self) -> bool:
        """Tell whether the state of any late module differs from how its import left it."""
        fingerprints = {late.fingerprint for late in self._modules.values()}
        return any(fingerprint.has_changed() for fingerprint in fingerprints if fingerprint)

    def _exec_module(self, loader: SourceFileLoader, module: ModuleType) -> None:
        """Run a module that is being imported, and follow it if it is a late one."""
        name = module.__name__
        is_being_imported = sys.modules.get(name) is module and not _has_run(module)
        if not (self.is_following and is_being_imported and self._libraries.is_users_module(module)):
            self._real_exec_module(loader, module)
            return
        self._discard([name])  # a loader that was made by hand has not asked the finder
        self.has_run_module = True
        if self._running:
            self._run(loader, module)
            return
        self._check_conditions()
        state_before = (current_settings(), RandomState.capture())
        try:
            self._run(loader, module)
        finally:
            if (current_settings(), RandomState.capture()) != state_before:
                self.are_unrepeatable = True
            brought = [late for late in self._modules.values() if late.fingerprint is None]
            fingerprint = Fingerprint([late.module for late in brought], self._libraries)
            for late in brought:
                late.fingerprint = fingerprint

    def _run(self, loader: SourceFileLoader, module: ModuleType) -> None:
        name = module.__name__
        with self._reads.collecting() as seen, self.noticing_imports():
            late = _LateModule(module=module, reads=seen, is_kept=self._is_keeping)
            self._modules[name] = late
            if self._running:
                self._running[-1].imports.add(name)
            self._running.append(late)
            try:
                self._real_exec_module(loader, module)
            except BaseException:
                del self._modules[name]
                raise
            finally:
                self._running = [other for other in self._running if other is not late]
        if sys.modules.get(name) is not module:  # it has put another object in its place
            self.are_unrepeatable = True

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Find a parked module, if it is what an import would give now. Python asks this finder before all others."""
        if self._is_suspended or name not in self._parked:
            return None
        late = self._modules[name]
        if not late.is_kept:
            self._check_conditions()
            if self.are_unrepeatable:
                self._discard([parked for parked in self._parked if not self._modules[parked].is_kept])
                return None
        spec = copy.copy(late.module.__spec__) or ModuleSpec(name, None)
        spec.loader = _ParkedLoader(late.module, functools.partial(self.bring_back, [name]))  # type: ignore[assignment]
        return spec

    def _discard(self, names: Iterable[str]) -> None:
        """Give up those of these modules that are parked, so that this trial runs them anew."""
        discarded_names = self._parked.intersection(names)
        if discarded_names:
            self.are_unrepeatable = True
            self._parked -= discarded_names
            self._discarded += [self._modules.pop(name).module for name in discarded_names]
            self._forget_users_of(discarded_names)

    def bring_back(self, names: Iterable[str]) -> None:
        """Count the late modules among these as imported now, with all that they import, and unpark them."""
        unvisited = [name for name in names if name in self._modules]
        if self._running:
            self._running[-1].imports.update(unvisited)
        needed: set[str] = set()
        while unvisited:
            name = unvisited.pop()
            if name in self._modules and name not in needed:
                needed.add(name)
                unvisited += [*self._modules[name].imports, name.rpartition(".")[0]]
        for name in sorted(needed):  # a package comes before its modules
            late = self._modules[name]
            self._reads.replay(late.reads)
            if name in self._parked:
                self._parked.remove(name)
                sys.modules[name] = late.module
                if late.was_attribute:
                    _package_namespace(name)[name.rpartition(".")[2]] = late.module

    @contextlib.contextmanager
    def noticing_imports(self) -> Iterator[None]:
        """Credit the block with the reads of late modules that it imports, also of those that are loaded already."""
        starts_listening = self.is_following and not self.open_blocks
        self.open_blocks += 1
        try:
            with listening_to_imports(self.bring_back) if starts_listening else contextlib.nullcontext():
                yield
        finally:
            self.open_blocks -= 1

    @contextlib.contextmanager
    def outliving_trial(self) -> Iterator[None]:
        """Keep the modules that the block imports, since an object that outlives the trial needs its classes."""
        was_keeping = self._is_keeping
        were_unrepeatable = self.are_unrepeatable
        self._is_keeping = True
        try:
            with self.noticing_imports():
                yield
        finally:
            self._is_keeping = was_keeping
        self.are_unrepeatable = were_unrepeatable or bool(self._discarded)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Neither follow the block's imports, nor give it the parked modules."""
        was_following = self.is_following
        self.is_following = False
        self._is_suspended = True
        try:
            yield
        finally:
            self.is_following = was_following
            self._is_suspended = False

    def park(self) -> None:
        """Take all late modules out of `sys.modules` and out of their packages."""
        for name in sorted(self._modules.keys() - self._parked, reverse=True):  # a module comes before its package
            late = self._modules[name]
            if sys.modules.get(name) is not late.module:  # the trial has removed it, to have it run again
                self.are_unrepeatable = True
                late.is_kept = False
            late.was_attribute = unload(name)
            self._parked.add(name)

    def give_up(self, also_kept: bool) -> list[ModuleType]:
        """Forget the parked modules, so that a later import runs them anew, and return them."""
        names = {name for name in self._parked if also_kept or not self._modules[name].is_kept}
        modules = self._discarded + [self._modules.pop(name).module for name in names]
        self._discarded = []
        self._parked -= names
        return modules


class _ParkedLoader:
    """Gives the import system a parked module in place of a new one."""

    def __init__(self, module: ModuleType, bring_back: Callable[[], None]) -> None:
        self._module = module
        self._own_spec = module.__spec__
        self._bring_back = bring_back

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._own_spec
        self._bring_back()

    def __getattr__(self, name: str) -> Any:
        """Leave all else, such as reading a package's data, to the module's own loader."""
        return getattr(self._module.__loader__, name)


def _has_run(module: ModuleType) -> bool:
    """Tell whether a module's code has run before, as it has for `importlib.reload`."""
    return "__builtins__" in vars(module)


def _package_namespace(name: str) -> dict[str, object]:
    """Return the globals of the package that holds the named module, or an empty dict if there is none."""
    return getattr(sys.modules.get(name.rpartition(".")[0]), "__dict__", {})


def unload(name: str) -> bool:
    """Remove a module from `sys.modules` and from its package. Return whether the package had it as an attribute."""
    module = sys.modules.pop(name, None)
    package_namespace = _package_namespace(name)
    attribute = name.rpartition(".")[2]
    is_attribute = module is not None and package_namespace.get(attribute) is module
    if is_attribute:
        del package_namespace[attribute]
    return is_attribute
