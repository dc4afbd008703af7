"""Stands in for tables, images, plots and the rest of wandb. They can be imported, built and called, and do nothing."""

from __future__ import annotations

import importlib.machinery
import types
from collections.abc import Iterator


def look_up(name: str, working_names: dict[str, object]) -> object:
    """Return what stands for a name in wandb: the working object if there is one, and otherwise an inert class.

    A class can be called like a function, and also serves in isinstance and as a base.
    """
    if name.startswith("__"):
        raise AttributeError(name)
    if name in working_names:
        return working_names[name]
    if name.endswith("Error"):  # an `except` clause needs a real exception
        return working_names["Error"]
    return _InertClass(name, (Inert,), {"_working_names": working_names})


class _InertClass(type):
    """Gives an inert class any attribute, so that `wandb.plot.line` works."""

    _working_names: dict[str, object] = {}

    def __getattr__(cls, name: str) -> object:
        return look_up(name, cls._working_names)


class Inert(metaclass=_InertClass):
    """An object that accepts any use, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *_: object, **__: object) -> Inert:
        return self

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getitem__(self, _: object) -> Inert:
        return self

    def __setitem__(self, *_: object) -> None:
        pass

    def __iter__(self) -> Iterator[object]:
        return iter(())


class SubmoduleFinder:
    """An import hook that answers `import wandb.anything` with a package in which every name can be looked up."""

    def __init__(self, package: str, working_names: dict[str, object]) -> None:
        self._package = package
        self._working_names = working_names

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(self._package + "."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """Leave it to Python to create an empty module."""

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: look_up(name, self._working_names)
