"""Keeps bitsandbytes from fetching a kernel from the hub, which would be code that no commit pins.

On a CPU with AVX512-BF16 it does that while it is imported, and peft imports it for any LoRA. It has no switch for
this, but uses a kernel of its own if the package `kernels` cannot be imported. Importing this module imports neither.
"""

import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

FETCHING_MODULE = "bitsandbytes.backends.cpu.ops"


class _LoaderWithoutKernels(SourceFileLoader):
    """Runs a module as if `kernels` were not installed."""

    def exec_module(self, module: ModuleType) -> None:
        modules: dict[str, ModuleType | None] = sys.modules  # type: ignore[assignment]
        imported_before = modules.get("kernels")
        logger = logging.getLogger(FETCHING_MODULE)
        modules["kernels"] = None  # this makes its import fail
        logger.disabled = True  # it would advise to install the package
        try:
            super().exec_module(module)
        finally:
            logger.disabled = False
            del modules["kernels"]
            if imported_before:
                modules["kernels"] = imported_before


class _Finder:
    """Gives FETCHING_MODULE that loader, and leaves all other modules to the other finders."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != FETCHING_MODULE:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _LoaderWithoutKernels(name, spec.origin)
        return spec


_FINDER = _Finder()


def refuse() -> None:
    """See to it that bitsandbytes asks the hub for nothing, whenever this process or a fork of it imports that."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
