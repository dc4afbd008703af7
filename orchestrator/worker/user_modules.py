"""What a trial does to modules: those of the user that it imports, their globals, and its patches to libraries."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

OFTEN_PATCHED = ("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim", "random", "time")
PLAIN = (bool, int, float, str)
IMMUTABLE = 1 << 8  # among a class's flags


def _file(module: Any) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def _fingerprint(value: Any) -> Any:
    """It changes when a global does in a way that a result could rest on. Filling an empty cache is not one."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.Module):
        return [x._version for x in value.parameters() if not x.is_inference()]
    if type(value) is list:
        return len(value)
    if type(value) is dict:
        return {name: item for name, item in value.items() if type(item) in PLAIN} if len(value) < 1000 else None
    return value if type(value) in PLAIN else None


class UserModules:
    """Made once the user's file has been imported."""

    def __init__(self, is_local: Callable[[str], bool]) -> None:
        self._is_local, self._known = is_local, set(sys.modules)
        self.unloaded: set[str] = set()  # files
        own = [x for x in list(sys.modules.values()) if _file(x).endswith(".py") and is_local(_file(x))]
        self._globals = [
            (module, name, mark)
            for module in own
            for name, value in list(vars(module).items())
            if not name.startswith("__") and (mark := _fingerprint(value)) is not None
        ]
        named = [x for module in own for x in vars(module).values() if isinstance(x, ModuleType)]
        libraries = {builtins, *own, *named, *(sys.modules[x] for x in OFTEN_PATCHED if x in sys.modules)}
        classes = {x for module in libraries for x in list(vars(module).values()) if issubclass(type(x), type)}
        self._spaces = [(owner, dict(vars(owner))) for owner in (*libraries - {sys}, *classes)]
        self._spaces = [x for x in self._spaces if not isinstance(x[0], type) or not x[0].__flags__ & IMMUTABLE]
        self._functions = {id(x) for _, names in self._spaces for x in names.values() if callable(x)}

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """An object that outlives the trial needs the modules of its classes."""
        yield
        self._known = set(sys.modules)

    def changed_globals(self) -> list[str]:
        """They outlive a trial, as the docs say, so this is for a warning."""
        found = []
        for module, name, before in self._globals:
            now = _fingerprint(vars(module).get(name))
            if type(before) is dict and type(now) is dict:
                now = {key: now.get(key) for key in before}
            if now != before and before == before:  # NaN differs from itself
                found.append(f"{name} in {_file(module).rpartition('/')[2]}")
        return found

    def reset(self, root: str) -> list[str]:
        """Undoes patches, and forgets the modules under `root` that the trial imported. Gives their files."""
        for owner, before in self._spaces:
            with contextlib.suppress(Exception):  # an array that took a name's place cannot be compared
                if vars(owner) == before:
                    continue
            self._unpatch(owner, before)
        if len(sys.modules) == len(self._known):
            return []
        new = {name: _file(sys.modules.get(name)) for name in sys.modules.keys() - self._known}
        own = {name: file for name, file in new.items() if file.startswith(f"{root}/") and self._is_local(file)}
        if not all(file.endswith(".py") for file in own.values()):  # an extension cannot be loaded twice
            own = {}
        for name in own:
            parent, _, last = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(last, None)
            del sys.modules[name]
        self._known = set(sys.modules)
        self.unloaded |= set(own.values())
        return list(own.values())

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
