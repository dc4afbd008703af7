"""What a trial does to modules: those of the user that it imports, their globals, and its patches to libraries."""

import argparse
import builtins
import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from orchestrator.trial.overlay import Overlay
from orchestrator.worker.process_state import settings_now

OFTEN_PATCHED = ("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim", "random", "time")
PLAIN = (bool, int, float, str)
IMMUTABLE = 1 << 8  # among a class's flags
DEEPEST, LARGEST = 3, 200  # of the settings that are looked for inside a global


def _file(module: Any) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def _marks(value: Any, own: set[str], depth: int = 0) -> Any:
    """What a result could rest on in a global, or None. `own` names the user's modules."""
    kind = type(value)
    if kind in PLAIN:
        return repr(value)
    if kind is list:
        return len(value)
    if issubclass(kind, sys.modules["torch"].nn.Module):
        return [x._version for x in value.parameters() if not x.is_inference()]
    ours = (value if issubclass(kind, type) else kind).__module__ in own
    if ours or kind in (argparse.Namespace, SimpleNamespace):
        value = dict(getattr(value, "__dict__", ()))
    if not issubclass(type(value), dict) or len(value) > LARGEST or depth >= DEEPEST:
        return None
    inner = ((name, _marks(x, own, depth + 1)) for name, x in dict.items(value) if not str(name).startswith("__"))
    return {name: mark for name, mark in inner if mark is not None}


def _differs(before: Any, now: Any) -> bool:
    """A new key is not a change: that is how a cache fills."""
    if isinstance(before, dict) and isinstance(now, dict):
        return any(_differs(mark, now.get(name)) for name, mark in before.items())
    return bool(before != now)


class UserModules:
    """Made once the user's file has been imported.

    A module that a trial imports stays loaded, unless that import could have gone otherwise for the next trial, or
    has set something that is about to be reset.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._is_local = overlay, overlay.is_local
        self.unloaded: set[str] = set()  # files
        self._globals: list[tuple[ModuleType, str, Any]] = []
        self._own: set[str] = set()
        self._imported: list[ModuleType] = []  # by the running trial
        self._importing = self._again = False
        self._gone: list[weakref.ref[Any]] = []
        own = [x for x in list(sys.modules.values()) if _file(x).endswith(".py") and self._is_local(_file(x))]
        self._watch(own)
        named = [x for module in own for x in vars(module).values() if isinstance(x, ModuleType)]
        libraries = {builtins, *own, *named, *(sys.modules[x] for x in OFTEN_PATCHED if x in sys.modules)}
        torch = sys.modules["torch"]  # its hundreds of other classes would cost each trial a millisecond
        classes = {
            x for module in libraries - {torch} for x in list(vars(module).values()) if issubclass(type(x), type)
        }
        classes.add(torch.Tensor)
        owners = (*libraries - {sys}, *(x for x in classes if not x.__flags__ & IMMUTABLE))
        self._spaces = [(owner, dict(vars(owner))) for owner in owners]
        self._functions = {id(x) for _, names in self._spaces for x in names.values() if callable(x)}
        plain = SourceFileLoader.exec_module
        SourceFileLoader.exec_module = lambda loader, module: self._execute(plain, loader, module)  # type: ignore[method-assign,assignment]
        self.begin({})

    def _watch(self, modules: list[ModuleType]) -> None:
        self._own |= {module.__name__ for module in modules}
        self._globals += [
            (module, name, marks)
            for module in modules
            for name, value in list(vars(module).items())
            if not name.startswith("__") and (marks := _marks(value, self._own)) not in (None, {})
        ]

    def _circumstances(self, environment: dict[str, str]) -> tuple[Any, ...]:
        return environment, list(sys.argv), list(sys.path), os.getcwd(), self._overlay.writes

    def begin(self, environment: dict[str, str]) -> None:
        self._at_start = self._circumstances(environment)

    def _execute(self, plain: Any, loader: Any, module: ModuleType) -> None:
        if not self._is_local(_file(module)):
            return plain(loader, module)
        self._imported.append(module)
        if self._importing:
            return plain(loader, module)
        self._again |= self._circumstances(dict(os.environ)) != self._at_start or bool(self.changed_globals())
        before, count, self._importing = settings_now(), len(self._imported) - 1, True
        try:
            plain(loader, module)
        finally:
            self._importing = False
            self._again |= settings_now() != before
        return self._watch(self._imported[count:])

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """An object that outlives the trial needs the modules of its classes."""
        count, again = len(self._imported), self._again
        yield
        del self._imported[count:]
        self._again = again

    def changed_globals(self) -> list[str]:
        """They outlive a trial, as the docs say, so this is for a warning."""
        return [
            f"{name} in {os.path.basename(_file(module))}"
            for module, name, before in self._globals
            if _differs(before, _marks(vars(module).get(name), self._own))
        ]

    def reset(self) -> list[str]:
        """Undoes patches, and forgets the modules that must be imported anew. Gives their files."""
        for owner, before in self._spaces:
            with contextlib.suppress(Exception):  # an array that took a name's place cannot be compared
                if vars(owner) == before:
                    continue
            self._unpatch(owner, before)
        modules, self._imported, self._again = self._imported if self._again else [], [], False
        for module in modules:
            if sys.modules.get(name := module.__name__) is module:
                getattr(sys.modules.get(name.rpartition(".")[0]), "__dict__", {}).pop(name.rpartition(".")[2], None)
                del sys.modules[name]
            made = (x for x in vars(module).values() if issubclass(type(x), type | FunctionType))
            self._gone += [weakref.ref(x) for x in made if x.__module__ == name]
        if modules:
            self._globals = [watched for watched in self._globals if watched[0] not in modules]
        self.unloaded.update(map(_file, modules))
        return list(map(_file, modules))

    def survivor(self) -> str | None:
        """An object of a forgotten module would not be of the class that the next import makes."""
        if not self._gone:
            return None
        gc.collect()
        gone, self._gone = self._gone, []
        return next((f"{x.__module__}.{x.__name__} in use" for ref in gone if (x := ref()) is not None), None)

    def _unpatch(self, owner: Any, before: dict[str, Any]) -> None:
        """Libraries patch each other when they are imported, and that stays. So does a global that was None."""
        for name, value in list(vars(owner).items()):
            if value is before.get(name):
                continue
            inner = getattr(value, "__func__", None) or getattr(value, "func", None) or value
            file = getattr(getattr(inner, "__code__", None), "co_filename", "")
            patch = callable(inner) and (self._is_local(file) or id(value) in self._functions)
            if patch and callable(getattr(before.get(name), "__func__", before.get(name))):
                setattr(owner, name, before[name])
            elif patch and name not in before and isinstance(owner, type) and self._is_local(file):
                delattr(owner, name)
            else:
                before[name] = value
