"""Tables, images, plots and the rest of wandb: they can be imported, built and called, and do nothing."""

from __future__ import annotations

import importlib.machinery
import types
from typing import Any


def member(name: str, real: dict[str, Any]) -> Any:
    """A class, so that it also serves in isinstance and as a base."""
    if name.startswith("__"):
        raise AttributeError(name)
    if name in real:
        return real[name]
    if name.endswith("Error"):  # for except clauses
        return real["Error"]
    return _Kind(name, (Inert,), {"_real": real})


class _Kind(type):
    _real: dict[str, Any] = {}

    def __getattr__(cls, name: str) -> Any:
        return member(name, cls._real)


class Inert(metaclass=_Kind):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *_: Any, **__: Any) -> Inert:
        return self

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def __getitem__(self, _: Any) -> Inert:
        return self

    def __setitem__(self, *_: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


class Submodules:
    """Answers `import wandb.anything`."""

    def __init__(self, package: str, real: dict[str, Any]) -> None:
        self.package, self.real = package, real

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.startswith(self.package + "."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: member(name, self.real)
